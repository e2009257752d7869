"""Keeps the libraries' chatter out of a command's log. Python callers get the libraries' defaults.

No library's verbosity is lowered as a whole, so its reports of missing weights and of slow
fall-backs still appear.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_is_quiet = False
# A second bar at a position of its own would move the cursor with escape codes.
_BAR_IN_A_LOG = {"delay": 30, "mininterval": 30, "position": 0}


def quiet_libraries() -> None:
    """Call before tqdm is imported. It imports no library itself, so help stays quick."""
    global _is_quiet
    _is_quiet = True
    # transformers' own switch would hide the hub's downloads too.
    os.environ.setdefault("TQDM_DISABLE", "1")
    # peft imports bitsandbytes if it is there, which then misses a CPU kernel that we never use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    logging.getLogger("transformers.tokenization_utils_base").addFilter(_is_not_about_length)
    pipeline = "diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3"
    logging.getLogger(pipeline).filters = [_FirstTruncations()]
    # peft corrects this itself, for GPT-2's transposed layers.
    warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")
    # Harmful only if the result is changed in place, and these two modules' results never are.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP(Head|ScienceNetwork)\) ret")


@contextmanager
def download_bar() -> Iterator[Any]:
    """Yield the hub's `tqdm_class`. Its own bars appear even when every file is already cached."""
    if not _is_quiet:
        yield None
        return
    from huggingface_hub.utils import tqdm

    bars: list[tqdm] = []

    class BytesIfSlow(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            pace = {"delay": 2} if sys.stderr.isatty() else _BAR_IN_A_LOG
            options |= {"disable": options.get("unit") != "B", **pace}
            super().__init__(*arguments, **options)
            bars.append(self)

        def display(self, *arguments: Any, **options: Any) -> Any:
            # The hub asks for a redraw at the end, which tqdm grants whatever the delay.
            is_due = self.n > 0 and self.format_dict["elapsed"] >= self.delay
            return is_due and super().display(*arguments, **options)

    try:
        yield BytesIfSlow
    finally:
        for bar in bars:  # The hub leaves them open, and the log would go on in their line.
            bar.close()


def _is_not_about_length(record: logging.LogRecord) -> bool:
    """It foretells indexing errors, but long texts are cut or refused before a model sees them."""
    return not record.getMessage().startswith("Token indices sequence length is longer")


class _FirstTruncations(logging.Filter):
    """diffusers quotes the lost end of every long prompt, once per text encoder."""

    def __init__(self) -> None:
        super().__init__()
        self._causes: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        cause = record.getMessage().partition(":")[0]
        if "was truncated because" not in cause:
            return True
        is_first = cause not in self._causes
        self._causes.add(cause)
        record.msg = f"{record.msg} (Further prompts that this limit cuts are not reported.)"
        return is_first
