# First run `python -m trainer data captions`, or add next_byte.data=FILE.
recipe: next_byte
experiment:
  name: next_byte
  log_every: 20
training:
  max_train_steps: 200
next_byte:
  data: data/captions.txt
optimizer:
  params: {lr: 3.0e-3}
