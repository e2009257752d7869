"""URSA: discrete diffusion over the codes of a video or image tokenizer."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.models.ursa.transformer import URSA

__all__ = ["URSA"]


def __getattr__(name: str) -> Any:
    """Import the network when it is first used, so that this package's settings need no torch."""
    if name != "URSA":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainer.models.ursa.transformer import URSA

    return URSA
