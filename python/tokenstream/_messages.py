"""Makes messages safe to print, whatever the names and URLs that they quote."""

import re
import warnings

from tokenstream._urls import redact

# A terminal obeys control characters, and a line end would let a name pass for another message.
# The rest break lines or reorder them, or stand for the bytes of a name that are not UTF-8.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff]")


def harmless(text: str) -> str:
    """`text` with its control characters spelled out, as JSON would spell them."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def printable(message: str) -> str:
    """`message` on one line, without control characters or the credentials of a URL."""
    return harmless(redact(message))


def warn(message: str, stacklevel: int) -> None:
    warnings.warn(printable(message), stacklevel=stacklevel + 1)
