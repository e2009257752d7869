"""Reword tokenstream's advice for commands that offer only some of its options."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tokenstream
from trainer.errors import UserError

_SKIPPING = " (skip_bad_rows=True skips such rows)"
_OPTIONS = "column|decimal_comma|delimiter|encoding|escape|format|max_row_bytes|quoting"
# From the start of the first clause that suggests an option, to the end of the message.
_ADVICE = re.compile(
    rf"(; (if [^;]*?)?|, or |, and | and it needs )(set ({_OPTIONS})\b|({_OPTIONS})=).*", re.S
)


def cause_of(error: Exception) -> str:
    """Return an error's message without the advice to use `objects=`, which the trainer lacks."""
    return re.sub(r"; objects= [a-z ]+", "", str(error))


@contextmanager
def advising_flags(**flags: str) -> Iterator[None]:
    """Reword tokenstream's errors to suggest only `flags`, which maps its options to flags."""
    try:
        yield
    except tokenstream.Error as error:
        cause = _ADVICE.sub("", cause_of(error).replace(_SKIPPING, ""))
        cause = cause.replace("max_row_bytes=", "the limit in bytes, ")
        if error.option in flags:
            advice = f"\nName the right {error.option} with {flags[error.option]}."
        elif error.option == "cache_dir":
            cause, advice = cause.partition("; choose")[0], "\nSet TOKENSTREAM_CACHE to a folder."
        elif error.option and error.option != "encoding":
            advice = "\nMend the file, or convert it with `tokenstream prepare`."
        elif cause != str(error):
            advice = ""
        else:
            raise
        raise UserError(cause + advice) from None
