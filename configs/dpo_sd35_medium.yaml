# Offline DPO of SD3.5-medium with LoRA. Make the data with `python -m trainer data dpo`.
recipe: dpo
experiment:
  name: dpo_sd35_medium
  log_every: 1
  save_every: 100
training:
  max_train_steps: 300
  mixed_precision: bf16
dpo:
  model: stabilityai/stable-diffusion-3.5-medium
  data: data/pairs.parquet
  beta: 100
  guidance_scale: 4
  lora_rank: 32
  lora_alpha: 64
  # On one GPU, this is verl-omni's 16 pairs per step and 4 per update. On four GPUs, set it to 1.
  batch_size_per_gpu: 4
  updates_per_step: 4
evaluation:
  holdout: 32
  every: 20
optimizer:
  params: {lr: 2.0e-4, weight_decay: 1.0e-4}
lr_scheduler:
  params:
    lr_max: ${optimizer.params.lr}
    lr_min: ${optimizer.params.lr}
parallel:
  # Frozen weights of 4.5 GB fit on each GPU, so they are not gathered again for the backward pass.
  sharding: zero2
