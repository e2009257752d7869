"""The arguments of the `sample` command."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """None leaves a choice to what was recorded with the weights."""

    prompts: list[str]
    output: Path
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
