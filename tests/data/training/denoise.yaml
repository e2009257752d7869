# A small run of `denoise`, whose model and data the tests give.
recipe: denoise
experiment:
  name: demo_teacher
  log_every: 100
  save_every: 1000
training:
  seed: 0
  max_train_steps: 5000
  activation_checkpointing: false
denoise:
  model: data/digits/model
  data: data/digits/digits.parquet
  from_scratch: true
  max_prompt_length: 3
  batch_size_per_gpu: 48
optimizer:
  params: {lr: 3.0e-3, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer.params.lr}
    lr_min: 3.0e-5
    warmup_steps: 100
