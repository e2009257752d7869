"""DiffusionGemma: a causal encoder and a canvas denoiser that share their weights."""
