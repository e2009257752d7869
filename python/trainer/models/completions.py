"""Writing generated text to files and to the terminal."""

import re
from collections.abc import Callable, Iterable

from tokenstream import printable
from trainer.io.files import write_json
from trainer.io.terminal import console
from trainer.models.family import Batch, SampleRequest

# A terminal would obey these. Tabs and line ends are harmless.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_completions(request: SampleRequest, complete: Callable[[Batch], Iterable[str]]) -> None:
    """Write and print the texts that `complete` gives for each of this rank's batches."""
    for batch in request.batches():
        for sample, text in zip(batch, complete(batch), strict=True):
            path = request.file(sample, ".json")
            write_json(path, {"prompt": request.prompts[sample.place], "text": text})
            escaped = _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
            console.print(f"{printable(str(path))}: {escaped}")
