"""Offline Diffusion-DPO: move SD3 towards the winners of stored pairs of pictures."""
