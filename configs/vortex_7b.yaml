# A scientific language model with Vortex's settings for 7B weights on CUDA.
# Its keys are Vortex's, and those left out have Vortex's values.
# `python -m trainer configs vortex` prints those values.
model_name_or_path: Qwen/Qwen2.5-7B
train_files: data/science
device: cuda
micro_batch_size: 8
gradient_accumulation_steps: 4
use_amp: true
amp_dtype: bfloat16
