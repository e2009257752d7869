"""Generated text to the terminal and to files."""

import re
from collections.abc import Iterable
from pathlib import Path

from trainer.io.files import write_json
from trainer.io.media import first_free_number
from trainer.terminal import console

# A terminal would obey these. Tabs and line ends are harmless.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_completions(folder: Path, prompts: Iterable[str], texts: Iterable[str]) -> None:
    """One numbered JSON file a prompt. `texts` may be lazy: each is stored as it comes."""
    pairs = zip(prompts, texts, strict=True)
    for number, (prompt, text) in enumerate(pairs, first_free_number(folder)):
        path = folder / f"{number:04d}.json"
        write_json(path, {"prompt": prompt, "text": text})
        console.print(f"{path}: " + _CONTROL.sub(lambda found: repr(found[0])[1:-1], text))
