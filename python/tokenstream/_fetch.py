"""Remote files that are not a stream's tables: single files, and the manifests of tar shards."""

import hashlib
import os
import posixpath
from pathlib import Path

from tokenstream import _checks as check
from tokenstream._copies import write_whole
from tokenstream._data import Progress, cache_folder
from tokenstream._errors import DataError, FileError, MissingFileError
from tokenstream._mirror import Mirror
from tokenstream._nodes import LocalNode, Node
from tokenstream._remote import RemoteNode, Stores, concurrently
from tokenstream._sources import PathLike
from tokenstream._urls import is_url, redact


def fetch(
    location: PathLike, *, cache_dir: PathLike | None = None, progress: Progress | None = None
) -> Path:
    """The path of one file: its own, or for a URL that of an up-to-date copy in the cache."""
    if not is_url(location):
        return Path(location)
    mirror = Mirror(cache_folder(cache_dir), 1, check.progress(progress))
    node, shown = _node(str(location), Stores(mirror.folder)), redact(str(location))
    if node.kind is None:
        raise MissingFileError(f"{shown}: no such file", path=shown)
    if node.kind != "file":
        raise FileError(f"{shown} is a folder; name a file")
    mirror.fetch([node])
    return node.path


def local_manifest(
    manifest: PathLike, root: PathLike | None, cache_dir: Path, threads: int, progress: Progress
) -> PathLike:
    """A manifest of the same shards on this machine. One with nothing remote is itself."""
    if not isinstance(manifest, str | os.PathLike):
        return manifest
    path = fetch(manifest, cache_dir=cache_dir).expanduser()
    content = path.read_bytes() if path.is_file() and path.suffix != ".tar" else b""
    if not content or not (is_url(manifest) or is_url(root) or b"://" in content):
        return path if is_url(manifest) else manifest

    mirror = Mirror(cache_dir, threads, progress)
    stores, shown = Stores(mirror.folder), redact(str(manifest))
    roots = [] if root is None else [str(root)]
    if is_url(manifest):  # The working directory means nothing to it.
        folders = [*roots, posixpath.dirname(str(manifest).partition("?")[0])]
    else:
        folders = ["", *roots, str(path.parent)]
    try:
        lines = [line.split() for line in content.decode("utf-8-sig").split("\n")]
    except UnicodeDecodeError:
        raise DataError(f"{shown}: not UTF-8; save it as UTF-8") from None

    def find(name: str) -> Node:
        is_anchored = is_url(name) or name.startswith("/")
        places = [name] if is_anchored else [_join(folder, name) for folder in folders]
        for node in (_node(place, stores) for place in dict.fromkeys(places)):
            if node.kind == "file":
                return node
        tried = " and ".join(dict.fromkeys(places))
        raise DataError(
            f"{shown}: there is no file {redact(name)}; it was sought at {redact(tried)}"
        )

    names = list(dict.fromkeys(name for fields in lines for name in fields[:2]))
    nodes = dict(zip(names, concurrently(find, names), strict=True))
    mirror.fetch(nodes.values())
    # Relative, since a manifest's paths cannot hold a space and the cache's may.
    paths = {
        name: f"../{node.path.relative_to(mirror.folder)}"
        if isinstance(node, RemoteNode)
        else node.location
        for name, node in nodes.items()
    }
    text = "\n".join(" ".join([*map(paths.__getitem__, line[:2]), *line[2:]]) for line in lines)
    return _store(text.encode(), mirror, path.name)


def _join(folder: str, name: str) -> str:
    """A store does not resolve `./` or `../` itself."""
    scheme, separator, path = folder.rpartition("://")
    joined = posixpath.join(path, name)
    return scheme + separator + (posixpath.normpath(joined) if scheme else joined)


def _node(location: str, stores: Stores) -> Node:
    if not is_url(location):
        return LocalNode(str(Path(location).expanduser().absolute()))
    node, parts = stores.root_of(location)
    for part in parts:
        node = node.child(part)
    return node


def _store(content: bytes, mirror: Mirror, name: str) -> Path:
    path = mirror.folder / hashlib.sha256(content).hexdigest()[:24] / name
    with mirror.writing():
        mirror.copies.hold([path.parent.name])
        if not (path.is_file() and path.read_bytes() == content):
            write_whole(path, content)
    return path
