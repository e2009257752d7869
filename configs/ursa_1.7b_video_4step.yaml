# Distil URSA 1.7B for 49×320×512 video to 4 steps, through a target.
recipe: distill
experiment:
  name: ursa_1.7b_video_4step
  log_every: 10
  save_every: 100
training:
  seed: 42
  mixed_precision: bf16
  max_train_steps: 3500
  activation_checkpointing: auto
  compile: true
distill:
  teacher_ckpt: BAAI/URSA-1.7B-FSQ320
  prompt_source: data/Koala-36M-v1
  num_frames: 49
  height: 320
  width: 512
  max_prompt_length: 320
  motion_score: 9
  negative_prompt: worst quality, low quality, inconsistent motion, static, still, blurry, jittery, distorted, ugly
  batch_size_per_gpu: 1
  teacher_cfg_scale: 7.0
  student_steps: 4
  target_samples: 4000
  pool_steps: 20
  target_steps: 3000
  target_lr: 1.5e-5
  target_kl_share: 0.75
  pairing_steps: 1500
  pairing_lr: 1.0e-5
  fake_rounds: 1
  tau: 0.5
  student_temperature: 0.35
optimizer_student:
  params: {lr: 2.5e-6, betas: [0.9, 0.95], weight_decay: 0.01}
optimizer_aux:
  params: {lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer_student.params.lr}
    warmup_steps: 62
evaluation:
  holdout: 32
  every: 500
