"""A stream over tar shards of code arrays and their labels, local or remote."""

import hashlib
import json
import os
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenstream import _checks as check
from tokenstream import _native
from tokenstream._cache import cache_folder, write_whole
from tokenstream._checks import PathLike, Progress
from tokenstream._data import thread_count
from tokenstream._errors import DataError, FileError, SettingsError, despite_damage
from tokenstream._messages import harmless, is_url, redact
from tokenstream._mirror import Mirror, fetch
from tokenstream._nodes import Node
from tokenstream._processes import in_process_group, refuse_second_split
from tokenstream._remote import RemoteNode, concurrently
from tokenstream._state import Identity


@dataclass(frozen=True, eq=False)
class CodeBatch:
    """One rank's samples of one step. Their arrays are read only when `codes` is called."""

    #: [B]: each sample's place in the manifests. A repeated sample has the same one each time.
    row_ids: NDArray[np.int64]
    #: The samples' positions in the stream, which differ between visits to the same sample.
    positions: range
    ids: list[str]
    labels: list[dict[str, Any]]
    #: [B]: each sample's frames.
    lengths: NDArray[np.int64]
    _archive: _native.Archive

    def __len__(self) -> int:
        return len(self.row_ids)

    def codes(self, index: int) -> NDArray[np.int64]:
        """Read the codes of the batch's sample `index`, with shape [codebooks, frames]."""
        return self._archive.codes(self.row_ids[index].item())

    def locate(self, index: int) -> str:
        """Return the shard and id of the batch's sample `index`, for use in messages."""
        return harmless(self._archive.locate(self.row_ids[index].item()))


class CodeStream:
    """A stream of labelled code arrays, which shuffles and resumes as `Stream` does.

    Construction indexes any shard that needs it, and so checks every sample. Arguments that are
    not listed here mean what they do for `Stream`.

    Args:
        manifests: A manifest, a list of them, or `{manifest: repeat}`.
        root: Where else to look for the manifests' relative paths.
        codebooks: The number of rows that every array must have.
        codebook_size: If given, every code must be at least 0 and below this.
    """

    def __init__(
        self,
        manifests: PathLike | Sequence[PathLike] | Mapping[Any, int],
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        root: PathLike | None = None,
        codebooks: int | None = None,
        codebook_size: int | None = None,
        threads: int | None = None,
        cache_dir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        if isinstance(manifests, Mapping):
            repeats = list(manifests.items())
        else:
            listed = manifests if isinstance(manifests, list | tuple) else [manifests]
            repeats = [(path, 1) for path in listed]
        if not repeats:
            raise SettingsError("manifests is empty")
        self._repeats = [check.integer("each repeat", repeat) for _, repeat in repeats]
        workspace = (cache_folder(cache_dir), thread_count(threads))
        local = (
            _local_manifest(path, root, *workspace, check.progress(progress)) for path, _ in repeats
        )
        paths = [_manifest_path(path) for path in local]
        self._order = check.order(shuffle, seed)
        options = {
            **self._order,
            "manifests": list(zip(paths, self._repeats, strict=True)),
            "root": None if root is None or is_url(root) else _absolute("root", root),
            "codebooks": check.optional_integer("codebooks", codebooks),
            "codebook_size": check.optional_integer("codebook_size", codebook_size),
        }
        self._schedule = check.schedule(batch_size, rank, world_size, epochs, drop_last)
        self._ranks_are_default = rank is None and world_size is None
        self._options, self._workspace = options, workspace
        self._position, self._has_ended, self._closed = 0, False, False
        self._archive, self._identity = self._open(progress)

    @property
    def num_rows(self) -> int:
        """The number of samples in an epoch, over all ranks and with repeats."""
        return self._archive.rows()

    @property
    def unused_labels(self) -> int:
        """The number of labels that have no array in their shard."""
        return sum(unused for _, _, unused, _ in self._archive.shards())

    def state_dict(self) -> dict[str, Any]:
        """Return the stream's position as plain JSON values, which are the same on all ranks."""
        return self._identity.save(self._position)

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False
    ) -> None:
        """Move to a saved position, as `Stream.load_state_dict` does."""
        self._position = self._identity.position_in(state, allow_changed_data)
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed = True

    def __iter__(self) -> Self:
        refuse_second_split()
        if self._has_ended:
            cause = "this stream has reached its end, so this loop is empty"
            warnings.warn(f"{cause}. Ask it for all your epochs, and loop once", stacklevel=2)
        return self

    def __next__(self) -> CodeBatch:
        if self._closed:
            raise SettingsError("the stream is closed")
        if self._ranks_are_default and (now := in_process_group(self._schedule)) != self._schedule:
            self._schedule = now
            self._reopen()
        return despite_damage(self._take, self._identity.files, self._reopen)

    def _take(self) -> CodeBatch:
        parts = self._archive.batch(self._position)
        if parts is None:
            self._has_ended = True
            raise StopIteration
        row_ids, ids, labels, lengths, first, self._position = parts
        positions, parsed = range(first, first + len(ids)), json.loads(f"[{','.join(labels)}]")
        return CodeBatch(row_ids, positions, ids, parsed, lengths, self._archive)

    def _reopen(self) -> None:
        archive, identity = self._open(None)
        identity.require_same(self._identity)
        self._archive = archive

    def _open(self, progress: Progress | None) -> tuple[_native.Archive, Identity]:
        arguments = json.dumps([self._options, self._schedule])
        archive = _native.Archive(arguments, *self._workspace, check.progress(progress))
        shards = archive.shards()
        settings = {**self._order, "repeats": self._repeats}
        marks = [(manifest, fingerprint) for _, manifest, _, fingerprint in shards]
        sources = [{"rows": archive.rows(), "weight": 1}]
        order = {**self._order, "holdout": 0, "split": "train", "sources": sources}
        return archive, Identity.of_files(settings, order, [tar.name for tar, *_ in shards], marks)


def _manifest_path(given: Any) -> str:
    path = _absolute("each manifest", given)
    if Path(path).is_dir() or path.endswith(".tar"):
        raise FileError(f"{path} is not a manifest; pass the file that lists the tars and labels")
    return path


def _absolute(name: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise SettingsError(f"{name} must be a path, not {path!r}")
    return str(Path(path).expanduser().absolute())


def _local_manifest(
    manifest: PathLike, root: PathLike | None, cache_dir: Path, threads: int, progress: Progress
) -> PathLike:
    """Download a manifest's remote shards, and return a manifest that lists the local copies."""
    if not isinstance(manifest, str | os.PathLike):
        return manifest
    path = fetch(manifest, cache_dir=cache_dir).expanduser()
    content = path.read_bytes() if path.is_file() and path.suffix != ".tar" else b""
    if not content or not (is_url(manifest) or is_url(root) or b"://" in content):
        return path if is_url(manifest) else manifest

    mirror = Mirror(cache_dir, threads, progress)
    shown = redact(str(manifest))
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
        for node in map(mirror.node, dict.fromkeys(places)):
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
    """Join a folder and a name, resolving `./` and `../` in a URL since stores do not."""
    scheme, separator, path = folder.rpartition("://")
    joined = posixpath.join(path, name)
    return scheme + separator + (posixpath.normpath(joined) if scheme else joined)


def _store(content: bytes, mirror: Mirror, name: str) -> Path:
    path = mirror.folder / hashlib.sha256(content).hexdigest()[:24] / name
    with mirror.writing():
        mirror.copies.hold([path.parent.name])
        if not (path.is_file() and path.read_bytes() == content):
            write_whole(path, content)
    return path
