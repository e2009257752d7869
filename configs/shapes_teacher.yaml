# Train the preference demo's model from scratch. First run `python -m trainer data shapes`.
recipe: denoise
experiment:
  name: shapes_teacher
  log_every: 100
  save_every: 1000
training:
  seed: 0
  max_train_steps: 10000
  activation_checkpointing: false
denoise:
  model: data/shapes/model
  data: data/shapes/shapes.parquet
  from_scratch: true
  max_prompt_length: 5
  batch_size_per_gpu: 24
optimizer:
  target: torch.optim.Muon
  params: {lr: 8.0e-3, betas: [0.9, 0.95], weight_decay: 0.05}
lr_scheduler:
  params:
    lr_max: ${optimizer.params.lr}
    lr_min: 3.0e-5
    warmup_steps: 100
