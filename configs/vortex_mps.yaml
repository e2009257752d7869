# Vortex's settings for Apple silicon: one process, in fp32.
# Its keys are Vortex's, and those left out have Vortex's values.
# `python -m trainer configs vortex` prints those values.
model_name_or_path: HuggingFaceTB/SmolLM2-360M
train_files: data/science
device: mps
use_mps: true
micro_batch_size: 4
gradient_accumulation_steps: 4
use_amp: false
