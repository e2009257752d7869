# Distil the shipped video teacher for image-to-video on a CPU, and judge it on unseen first frames.
recipe: distill
experiment:
  name: video_demo_i2v
  log_every: 50
  save_every: 100
training:
  seed: 0
  max_train_steps: 300
  activation_checkpointing: false
distill:
  teacher_ckpt: ${_package_}/demo/video_teacher
  prompt_source: ${_package_}/demo/shapes_training.txt
  num_frames: 3
  height: 32
  width: 32
  max_prompt_length: 5
  batch_size_per_gpu: 16
  teacher_cfg_scale: 7.0
  image_to_video: true
  target_samples: 480
  target_steps: 200
  target_lr: 1.0e-3
  pairing_steps: 250
  pairing_lr: 1.0e-3
  use_surrogate_grad: true
  fake_rounds: 1
  tau: 0.2
  student_temperature: 0.2
optimizer_student:
  target: torch.optim.Muon
  params: {lr: 5.0e-5, betas: [0.9, 0.95], momentum: 0.9, weight_decay: 0.01}
optimizer_aux:
  target: torch.optim.Muon
  params: {lr: 1.0e-3, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler:
  params:
    lr_max: ${optimizer_student.params.lr}
    warmup_steps: 10
evaluation:
  data: ${_package_}/demo/shapes_held_out.txt
  samples_per_prompt: 40
  batch_size: 32
