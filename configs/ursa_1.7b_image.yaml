# Distil URSA 1.7B for 1024×1024 images.
recipe: distill
experiment:
  name: ursa_1.7b_image
  log_every: 10
  save_every: 100
training:
  seed: 42
  mixed_precision: bf16
  max_train_steps: 10000
distill:
  teacher_ckpt: BAAI/URSA-1.7B-IBQ1024
  prompt_source: data/prompts.txt
  num_frames: 1
  height: 1024
  width: 1024
  max_prompt_length: 320
  batch_size_per_gpu: 4
  teacher_cfg_scale: 7.0
  teacher_cfg_warmup_steps: 1000
  t_curriculum_steps: ${training.max_train_steps}
  p_init_mix_ratio: 0.2
  aux_noise_std: 1.0e-5
optimizer_student:
  params: {lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.01}
optimizer_aux:
  params: {lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer_student.params.lr}
    lr_min: 1.0e-6
    warmup_steps: 500
