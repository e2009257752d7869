# A direct run, on the teacher that the runs of an earlier release's demo name.
recipe: distill
experiment:
  name: demo
  log_every: 50
  save_every: 100
training:
  seed: 0
  max_train_steps: 500
  activation_checkpointing: false
distill:
  teacher_ckpt: ${_package_}/demo/teacher
  prompt_source: ${_package_}/demo/prompts.txt
  num_frames: 1
  height: 8
  width: 8
  max_prompt_length: 3
  batch_size_per_gpu: 16
  teacher_cfg_scale: 1.2
  use_surrogate_grad: true
optimizer_student:
  params: {lr: 3.0e-4, betas: [0.9, 0.95], weight_decay: 0.01}
optimizer_aux:
  params: {lr: 2.0e-3, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: 3.0e-4
    warmup_steps: 10
evaluation:
  batch_size: 25
