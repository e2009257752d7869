"""Stable Diffusion 3 and 3.5, on diffusers' classes."""
