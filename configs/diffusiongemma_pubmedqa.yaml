# LoRA SFT of DiffusionGemma 26B on PubMedQA. Make the data with `python -m trainer data pubmedqa`.
recipe: text_diffusion
experiment:
  name: diffusiongemma_pubmedqa
  save_every: 1000
  keep_last: 5
  export_checkpoints: true
training:
  max_train_steps: 2000
  seed: 42
  mixed_precision: bf16
text_diffusion:
  model: google/diffusiongemma-26B-A4B-it
  data: data/pubmedqa/pubmedqa_train.jsonl
  answers: long
  prompt_length: 1024
  canvas_length: 128
  canvases: 2
  # Over all GPUs. On more than two, raise it to a multiple of their number.
  global_batch_size: 2
  self_conditioning: 0.5
  decoder_loss_weight: 1
  encoder_loss_weight: 1
  stop_gradient_from_denoiser_to_encoder: false
  lora_rank: 4
  grad_clip: 1
sampler:
  steps: 32
  temperature: 0.7
  early_stopping: true
  entropy_threshold: 0.05
evaluation:
  data: data/pubmedqa/pubmedqa_test.jsonl
  holdout: 50
optimizer:
  params: {lr: 1.0e-4, betas: [0.95, 0.99], eps: 1.0e-8, weight_decay: 1.0e-4}
lr_scheduler:
  params:
    lr_max: ${optimizer.params.lr}
    lr_min: 1.0e-5
    warmup_steps: 100
