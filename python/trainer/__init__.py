"""Post-training of generative models on one FSDP2 engine."""
