"""One interface to files and folders, on disk or in a remote store, and globbing over it."""

import os
import stat
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol, Self, TypeAlias

from tokenstream._messages import warn
from tokenstream._names import CLUTTER

#: `None` where nothing is.
Kind: TypeAlias = Literal["file", "folder", "device"] | None


class Node(Protocol):
    #: Its path or URL, fit to be printed.
    location: str
    name: str

    @property
    def kind(self) -> Kind: ...

    @property
    def identity(self) -> Hashable:
        """A key that is the same for all links to this file or folder."""

    @property
    def path(self) -> Path:
        """The local path at which the file is read."""

    def child(self, name: str) -> Self: ...

    def children(self, *, descending: bool = False) -> Sequence[Self]:
        """List a folder in name order. `descending` hints that subfolders will be listed too."""


class LocalNode:
    def __init__(self, location: str, entry: os.DirEntry[str] | None = None) -> None:
        self.location, self.name, self._entry = location, location.rpartition("/")[2], entry

    @cached_property
    def kind(self) -> Kind:
        # A listing knows plain files without a call per file, which counts on network disks.
        if self._entry and self._entry.is_file(follow_symlinks=False):
            return "file"
        if self._status is None:
            return None
        mode = self._status.st_mode
        return "folder" if stat.S_ISDIR(mode) else "file" if stat.S_ISREG(mode) else "device"

    @property
    def identity(self) -> Hashable:
        status = self._status
        # Some mounts have no inode numbers, and empty files are often one and the same.
        if status and status.st_ino and (status.st_size or self.kind == "folder"):
            return status.st_dev, status.st_ino
        return self.location

    @property
    def path(self) -> Path:
        return Path(self.location)

    def child(self, name: str) -> Self:
        return type(self)(f"{self.location.rstrip('/')}/{name}")

    def children(self, *, descending: bool = False) -> Sequence[Self]:
        with os.scandir(self.location) as entries:
            nodes = [type(self)(entry.path, entry) for entry in entries]
        return sorted(nodes, key=lambda node: node.name)

    @cached_property
    def _status(self) -> os.stat_result | None:
        try:
            return os.stat(self.location)  # noqa: PTH116
        except PermissionError:
            raise
        except (OSError, ValueError):
            return None


def is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")


@contextmanager
def _unless_denied() -> Iterator[None]:
    """Warn of an unreadable folder, such as `lost+found`, and let the glob go on."""
    try:
        yield
    except PermissionError as error:
        warn(f"left out {error.filename}, which may not be read", stacklevel=1)


def glob(root: Node, parts: Sequence[str]) -> list[Node]:
    """Return the matches in path order. A part such as `[old]` is literal if that name exists."""
    is_recursive = any("**" in part for part in parts)

    def listed(folder: Node, part: str) -> Iterator[Node]:
        with _unless_denied():
            for node in folder.children(descending=part == "**") if folder.kind == "folder" else ():
                is_hidden = node.name.startswith(".") and not part.startswith(".")
                # As in a folder, a writer's `_temporary` holds no data, unless it is named.
                is_clutter = is_recursive and node.kind == "folder" and CLUTTER.fullmatch(node.name)
                if not is_hidden and (not is_clutter or node.name in parts):
                    yield node

    def below(folder: Node, ancestors: tuple[Hashable, ...]) -> Iterator[Node]:
        yield folder
        for node in listed(folder, "**"):
            if node.kind == "folder" and node.identity not in (*ancestors, folder.identity):
                yield from below(node, (*ancestors, folder.identity))

    def step(node: Node, part: str) -> Iterator[Node]:
        if part == "**":
            yield from below(node, ())
        elif not is_pattern(part) or ("*" not in part and exists(node.child(part))):
            yield node.child(part)
        else:
            yield from (child for child in listed(node, part) if fnmatchcase(child.name, part))

    def exists(node: Node) -> bool:
        with _unless_denied():
            return node.kind is not None
        return False

    nodes = [root]
    for part in [*parts, "*"] if parts and parts[-1] == "**" else parts:
        nodes = [match for node in nodes for match in step(node, part)]
    # A broken link that a pattern matched stays, to be reported.
    is_listed = bool(parts) and "*" in parts[-1]
    found = {node.location: node for node in nodes if is_listed or exists(node)}
    return [found[location] for location in sorted(found)]
