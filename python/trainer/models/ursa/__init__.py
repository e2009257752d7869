"""URSA: discrete diffusion over the codes of a video or image tokenizer."""

from trainer.models.ursa.transformer import URSA

__all__ = ["URSA"]
