"""The `data encode` command, which turns videos and pictures into URSA's codes."""

import functools
from typing import Any

from trainer.recipes.ursa.encode.request import EncodeRequest


@functools.wraps(EncodeRequest, updated=())  # typer reads the options and help from the class.
def encode(**options: Any) -> None:
    request = EncodeRequest(**options)
    from trainer.recipes.ursa.encode.encoding import encode_clips

    encode_clips(request)
