"""Where a file is: a path, or a URL, which stays a string since `Path` would fold its slashes."""

import posixpath
from pathlib import Path


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


def folder_of(file: str | Path) -> str | Path:
    return posixpath.dirname(str(file).partition("?")[0]) if is_url(file) else Path(file).parent


def url_within(folder: str | Path, name: str) -> str | None:
    """If the folder is remote and the name relative. No name leads to another host or bucket."""
    if not is_url(folder) or is_url(name) or name.startswith(("/", "~")):
        return None
    scheme, _, rest = str(folder).partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', path, name))}"
