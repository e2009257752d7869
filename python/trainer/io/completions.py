"""Generated text to the terminal and to files."""

from collections.abc import Iterable
from pathlib import Path

from trainer.io.files import write_json
from trainer.io.media import first_free_number
from trainer.terminal import console


def write_completions(folder: Path, prompts: Iterable[str], texts: Iterable[str]) -> None:
    """One numbered JSON file a prompt. `texts` may be lazy: each is stored as it comes."""
    pairs = zip(prompts, texts, strict=True)
    for number, (prompt, text) in enumerate(pairs, first_free_number(folder)):
        path = folder / f"{number:04d}.json"
        write_json(path, {"prompt": prompt, "text": text})
        console.print(f"{path}: {text}")
