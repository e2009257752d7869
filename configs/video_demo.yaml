# Distil the shipped teacher of moving garments on a CPU, and score it on unseen captions.
recipe: distill
experiment:
  name: video_demo
  log_every: 16
  save_every: 64
training:
  seed: 0
  max_train_steps: 448
  activation_checkpointing: false
distill:
  teacher_ckpt: ${_package_}/demo/garment_teacher
  prompt_source: ${_package_}/demo/garments.txt
  batch_size_per_gpu: 16
  student_steps: 1
  target_samples: 1024
  pool_steps: 12
  target_steps: 384
  target_lr: 1.5e-3
  target_kl_share: 0.75
  pairing_steps: 192
  pairing_lr: 1.0e-3
  fake_rounds: 1
  tau: 0.5
  student_temperature: 0.35
optimizer_student:
  params: {lr: 2.5e-4, betas: [0.9, 0.95], weight_decay: 0.01}
optimizer_aux:
  params: {lr: 1.0e-3, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer_student.params.lr}
    warmup_steps: 8
evaluation:
  every: 64
  holdout: 256
  max_prompts: 256
  samples_per_prompt: 4
  batch_size: 32
