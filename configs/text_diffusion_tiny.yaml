# Learn a generated question-answer task on a CPU. First run `python -m trainer data qa-tiny`.
recipe: text_diffusion
experiment:
  name: text_diffusion_tiny
  log_every: 100
training:
  max_train_steps: 700
  activation_checkpointing: false
text_diffusion:
  model: data/qa-tiny/model
  data: data/qa-tiny/train.jsonl
  answers: long
  instructions: ""
  canvas_length: 8
  canvases: 2
  global_batch_size: 32
  # The model is random, so all of it trains.
  lora_rank: 0
evaluation:
  data: data/qa-tiny/test.jsonl
  holdout: 50
  batch_size: 50
optimizer:
  params: {lr: 3.0e-3, betas: [0.9, 0.95]}
lr_scheduler:
  params:
    lr_max: ${optimizer.params.lr}
    warmup_steps: 30
