# Distil the shipped digit teacher at guidance 7 on a CPU, through a target.
recipe: distill
experiment:
  name: demo_guided
  log_every: 50
  save_every: 100
training:
  seed: 0
  max_train_steps: 700
  activation_checkpointing: false
distill:
  teacher_ckpt: ${_package_}/demo/teacher
  prompt_source: ${_package_}/demo/prompts.txt
  num_frames: 1
  height: 8
  width: 8
  max_prompt_length: 3
  batch_size_per_gpu: 16
  teacher_cfg_scale: 7.0
  target_samples: 2500
  target_steps: 900
  target_lr: 2.0e-3
  pairing_steps: 600
  pairing_lr: 2.0e-3
  use_surrogate_grad: true
  fake_rounds: 1
optimizer_student:
  params: {lr: 5.0e-5, betas: [0.9, 0.95], weight_decay: 0.01}
optimizer_aux:
  params: {lr: 2.0e-3, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer_student.params.lr}
    warmup_steps: 10
evaluation:
  every: 350
  samples_per_prompt: 50
  batch_size: 25
