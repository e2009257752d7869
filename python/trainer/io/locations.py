"""Resolve paths, URLs and Hugging Face ids. A URL stays a string: `Path` would fold its slashes."""

import posixpath
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from trainer.errors import UserError
from trainer.io.terminal import download_bar


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


def folder_of(file: str | Path) -> str | Path:
    return posixpath.dirname(str(file).partition("?")[0]) if is_url(file) else Path(file).parent


def url_within(folder: str | Path, name: str) -> str | None:
    """Join a remote folder and a relative name, or return None. The host never changes."""
    if not is_url(folder) or is_url(name) or name.startswith(("/", "~")):
        return None
    scheme, _, rest = str(folder).partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', path, name))}"


def locate_model(name: str | Path, only: Sequence[str] | None = None) -> Path:
    """Return a model's local folder. For a hub id, download the files that match `only`, or all."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file; a model is given as its folder.", path=name)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or path.parent.is_dir():
        raise UserError(f"{name}: there is no such folder.", path=name)
    return _download(str(name), tuple(only or ()))


@cache
def _download(name: str, only: tuple[str, ...]) -> Path:
    """Download once per process, so that the end of a long run does not depend on the hub."""
    from huggingface_hub import snapshot_download

    try:
        with download_bar() as bar:
            return Path(snapshot_download(name, allow_patterns=list(only) or None, tqdm_class=bar))
    except Exception as error:  # The client raises its own, its HTTP library's and OS errors.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder here, and Hugging Face did not provide it ({cause}). "
            "If it is gated or private, get access on its page and run `hf auth login`.",
            path=name,
        ) from None
