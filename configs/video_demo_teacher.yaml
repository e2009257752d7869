# Train the demo's teacher from scratch. First run `python -m trainer data garments FOLDER`.
recipe: denoise
experiment:
  name: video_demo_teacher
  log_every: 100
  save_every: 1000
training:
  seed: 0
  max_train_steps: 10000
  activation_checkpointing: false
denoise:
  model: data/garments/model
  data: data/garments/garments.parquet
  from_scratch: true
  max_prompt_length: 6
  batch_size_per_gpu: 32
optimizer:
  target: torch.optim.Muon
  params: {lr: 6.0e-3, betas: [0.9, 0.95], weight_decay: 0.05}
lr_scheduler:
  params:
    lr_max: ${optimizer.params.lr}
    lr_min: 3.0e-5
    warmup_steps: 100
