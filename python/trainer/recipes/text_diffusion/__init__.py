"""Supervised fine-tuning of DiffusionGemma on prompts and responses."""
