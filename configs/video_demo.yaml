# Distil the shipped video teacher at guidance 7 on a CPU, and judge it on unseen captions.
recipe: distill
experiment:
  name: video_demo
  log_every: 50
  save_every: 200
training:
  seed: 0
  max_train_steps: 800
  activation_checkpointing: false
distill:
  teacher_ckpt: ${_package_}/demo/video_teacher
  prompt_source: ${_package_}/demo/shapes_training.txt
  num_frames: 3
  height: 32
  width: 32
  max_prompt_length: 5
  batch_size_per_gpu: 16
  teacher_cfg_scale: 7.0
  target_samples: 1200
  target_steps: 600
  target_lr: 1.0e-3
  use_surrogate_grad: true
  fake_rounds: 1
optimizer_student:
  params: {lr: 3.0e-4, betas: [0.9, 0.95], weight_decay: 0.01}
optimizer_aux:
  params: {lr: 1.0e-3, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer_student.params.lr}
    warmup_steps: 10
evaluation:
  every: 200
  prompts: ${_package_}/demo/shapes_held_out.txt
  samples_per_prompt: 40
  batch_size: 24
