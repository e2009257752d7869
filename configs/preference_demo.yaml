# Teach a shipped model of moving shapes to prefer bright ones on a CPU, and judge it on unseen captions.
recipe: preference
experiment:
  name: preference_demo
  log_every: 10
training:
  seed: 0
  max_train_steps: 100
  activation_checkpointing: false
preference:
  model: ${_package_}/demo/video_teacher
  data: ${_package_}/demo/shade_pairs.parquet
  max_prompt_length: 5
  batch_size_per_gpu: 8
  beta: 20.0
optimizer:
  params: {lr: 1.0e-4, betas: [0.9, 0.95], weight_decay: 0.0}
lr_scheduler:
  params:
    warmup_steps: 5
evaluation:
  holdout: 64
  every: 50
