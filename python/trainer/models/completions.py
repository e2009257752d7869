"""Generated text to the terminal and to files."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from tokenstream import printable
from trainer.io.files import write_json
from trainer.io.locks import reserved_numbers
from trainer.io.terminal import console
from trainer.models.family import Batch, SampleRequest

# A terminal would obey these. Tabs and line ends are harmless.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_completions(folder: Path, prompts: Iterable[str], texts: Iterable[str]) -> None:
    """Write one numbered JSON file per prompt. `texts` may be lazy: each is stored as it comes."""
    prompts = list(prompts)
    with reserved_numbers(folder, len(prompts)) as first:
        for number, (prompt, text) in enumerate(zip(prompts, texts, strict=True), first):
            _write(folder / f"{number:04d}.json", prompt, text)


def share_completions(request: SampleRequest, complete: Callable[[Batch], Iterable[str]]) -> None:
    """As `write_completions`, for this rank's share of a request."""
    stems = request.stems()
    for batch in request.batches():
        for sample, text in zip(batch, complete(batch), strict=True):
            _write(stems[sample].with_suffix(".json"), request.prompts[sample.place], text)


def _write(path: Path, prompt: str, text: str) -> None:
    write_json(path, {"prompt": prompt, "text": text})
    console.print(
        f"{printable(str(path))}: " + _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
    )
