# Tune URSA 1.7B on your own pairs of 49×320×512 clips, which `data encode` has turned into codes.
recipe: preference
experiment:
  name: ursa_1.7b_video_preference
  log_every: 10
  save_every: 250
  sample_every: 500
training:
  seed: 42
  mixed_precision: bf16
  max_train_steps: 1000
  gradient_accumulation_steps: 4
preference:
  model: BAAI/URSA-1.7B-FSQ320
  data: data/my_pairs
  max_prompt_length: 320
  # As in distillation and sampling. Use null if the captions have a prefix already.
  motion_score: 9
  batch_size_per_gpu: 1
  # Not tuned at this size: sweep it, and watch eval/winner_drift.
  beta: 100.0
  denoising_weight: 1.0
  # 0 trains every weight, against a frozen copy, and wants a rate near 1.0e-6.
  lora_rank: 64
optimizer:
  params: {lr: 2.0e-5, betas: [0.9, 0.95], weight_decay: 0.0}
lr_scheduler:
  params:
    warmup_steps: 50
    final_ratio: 0.1
evaluation:
  holdout: 64
  every: 250
