# Vortex's settings for 13B weights on CUDA: LoRA on a frozen int8 backbone.
# Its keys are Vortex's, and those left out have Vortex's values.
# `python -m trainer configs vortex` prints those values.
model_name_or_path: allenai/OLMo-2-1124-13B
train_files: data/science
device: cuda
quantization: int8
micro_batch_size: 4
gradient_accumulation_steps: 4
use_amp: true
amp_dtype: bfloat16
