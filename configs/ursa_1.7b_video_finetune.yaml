# Fine-tune URSA 1.7B on your own 49×320×512 clips, which `data encode` has turned into codes.
recipe: denoise
experiment:
  name: ursa_1.7b_video_finetune
  log_every: 10
  save_every: 250
  sample_every: 1000
training:
  seed: 42
  mixed_precision: bf16
  max_train_steps: 5000
  gradient_accumulation_steps: 4
denoise:
  model: BAAI/URSA-1.7B-FSQ320
  data: data/my_codes
  max_prompt_length: 320
  batch_size_per_gpu: 1
  short_caption_probability: 0.5
  # In URSA's own training cache, these two are `text` and `flow`.
  short_caption_column: null
  motion_column: null
  # Above 0, such as 64, trains LoRA adapters, which usually want a higher learning rate.
  lora_rank: 0
optimizer:
  params: {lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    warmup_steps: 100
    final_ratio: 0.1
evaluation:
  holdout: 64
  every: 250
