# Learn a generated text-to-codes task on a CPU. First run `python -m trainer data tts-tiny`.
recipe: tts
experiment:
  name: tts_tiny
  log_every: 100
training:
  max_train_steps: 700
  activation_checkpointing: false
tts:
  data_config: data/tts-tiny/data_config.json
evaluation:
  every: 200
  samples: 200
model:
  llm_name_or_path: data/tts-tiny/backbone
  num_audio_codebook: 4
  audio_vocab_size: 17
  audio_mask_id: 16
  audio_codebook_weights: [4, 3, 2, 1]
processor:
  # Any one code of a frame gives the others away, so mask most.
  mask_ratio_range: [0.7, 1.0]
batching:
  batch_tokens_per_gpu: 512
optimizer:
  params: {lr: 3.0e-3, betas: [0.9, 0.95]}
sampler:
  num_step: 8
