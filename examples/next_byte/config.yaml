# Add next_byte.data=FILE: any text, CSV, JSON Lines or parquet file of captions.
recipe: next_byte
experiment:
  name: next_byte
  log_every: 20
training:
  max_train_steps: 200
optimizer:
  params: {lr: 3.0e-3}
lr_scheduler:
  params: {lr_max: 3.0e-3}
