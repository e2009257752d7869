"""Recognises URLs, and makes messages safe to print: no credentials, no control characters."""

import re
import warnings

_SCHEME = re.compile(r"\w+://")
# A secret key may hold a slash, so what follows a colon is a password unless it is a port.
# `Path` folds a URL's two slashes into one.
_LOGIN = re.compile(
    r"(\w://|\b(?:https?|s3|gs|hf)://?)(?:[^\s/:@\[]*:(?!\d+/)[^\s@]*@)?(?:[^\s/?]*@)?"
)
# Elsewhere `?` is a glob's.
_QUERY = re.compile(
    r"""(https?:/ (?: [^\s?]* | [^\n?]{0,1024} (?=\?[^\s=]+=) ))  # People type spaces in paths,
    \? (?: \S*\s (?=[^\s&]*&[^\s=]+=) )*                          # and in values.
    \S*? (?= ['"\])]* [,:]? (?:\s|$) )""",
    re.IGNORECASE | re.VERBOSE,
)

# A terminal obeys control characters, and a line end would let a name pass for another message.
# The rest break lines or reorder them, or stand for the bytes of a name that are not UTF-8.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff]")


def is_url(location: object) -> bool:
    return isinstance(location, str) and _SCHEME.match(location) is not None


def redact(text: str) -> str:
    """Remove the `user:password@` and the query string from every URL in `text`."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1", text))


def harmless(text: str) -> str:
    """Escape the control characters in `text`, as JSON would."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def printable(message: str) -> str:
    """Return `message` on one line, with control characters escaped and URLs redacted."""
    return harmless(redact(message))


def warn(message: str, stacklevel: int) -> None:
    warnings.warn(printable(message), stacklevel=stacklevel + 1)
