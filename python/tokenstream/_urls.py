"""Telling URLs from paths, and keeping their credentials out of sight."""

import re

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


def is_url(location: object) -> bool:
    return isinstance(location, str) and _SCHEME.match(location) is not None


def redact(text: str) -> str:
    """`text` without the `user:password@` or the query string of any URL in it."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1", text))
