"""The arguments of the `sample` command."""

from dataclasses import dataclass, fields
from pathlib import Path

from trainer.errors import UserError

_ALWAYS_USED = ("prompts", "output", "seed", "batch_size", "device")


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """None leaves a choice to what was recorded with the weights."""

    prompts: list[str]
    output: Path
    weights: str | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    motion: float | None = None
    frames: int | None = None
    height: int | None = None
    width: int | None = None
    prompt_length: int | None = None
    format: str | None = None
    fps: int = 12
    seed: int = 0
    batch_size: int = 1
    device: str = "auto"

    def refuse_all_but(self, *used: str, making: str = "text") -> None:
        """Refuse the options that a recipe would otherwise ignore."""
        for option in fields(self):
            is_given = getattr(self, option.name) != option.default
            if is_given and option.name not in (*_ALWAYS_USED, *used):
                raise UserError(f"--{option.name.replace('_', '-')} does not apply to {making}.")
