# Distil URSA 1.7B for 49×320×512 video.
recipe: distill
experiment:
  name: ursa_1.7b_video
  log_every: 10
  save_every: 100
training:
  seed: 42
  mixed_precision: bf16
  max_train_steps: 10000
distill:
  teacher_ckpt: BAAI/URSA-1.7B-FSQ320
  prompt_source: data/Koala-36M-v1
  num_frames: 49
  height: 320
  width: 512
  max_prompt_length: 320
  batch_size_per_gpu: 1
  teacher_cfg_scale: 7.0
  teacher_cfg_warmup_steps: 1000
  t_curriculum_steps: ${training.max_train_steps}
  p_init_mix_ratio: 0.2
  aux_noise_std: 1.0e-5
optimizer_student:
  params: {lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.01}
optimizer_aux:
  params: {lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer_student.params.lr}
    lr_min: 1.0e-6
    warmup_steps: 500
