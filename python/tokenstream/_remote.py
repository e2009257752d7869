"""Remote files as nodes, and the base class of stores, which reads them through fsspec."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias, TypeVar

from tokenstream._errors import NO_ROOM, Error, FileError, MissingFileError, SettingsError
from tokenstream._messages import redact
from tokenstream._nodes import Kind, Node

T = TypeVar("T")
U = TypeVar("U")

# The stores' names for what changes with a file's content, best first.
_VERSION_KEYS = ("ETag", "generation", "blob_id", "xet_hash", "Last-Modified")
#: The most that one request asks for, and so the most that a dropped connection costs.
CHUNK_BYTES = 16 << 20
#: The replies after which a request is tried again.
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_CONCURRENT_REQUESTS = 16

#: Within `pinned_versions`, what the stores have answered.
_pinned: dict[Hashable, Any] | None = None


@contextmanager
def pinned_versions() -> Iterator[None]:
    """Pin each remote file and folder to the version that the block first opens.

    Put it around a job that opens the same source more than once. Later openings then get the same
    rows whatever has been uploaded since, and ask the store nothing.
    """
    global _pinned
    outer, _pinned = _pinned, {} if _pinned is None else _pinned
    try:
        yield
    finally:
        _pinned = outer


@dataclass(frozen=True)
class Status:
    kind: Kind
    size: int | None = None
    version: str | None = None
    #: The content's checksum, if the store gives one.
    sha256: str | None = None

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        if info["type"] == "directory":
            return cls("folder")
        version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)
        return cls("file", info["size"], version)


#: What is in a folder, each by the names that lead to it from there.
Listing: TypeAlias = list[tuple[list[str], Status | None]]


class RemoteNode:
    """A remote file or folder. Print its `location`, never `address`, which may hold secrets."""

    def __init__(
        self, store: "Store", location: str, address: str, *, is_root: bool = False
    ) -> None:
        self.store, self.location, self.address = store, location, address
        self.name = location.rpartition("/")[2]
        self._status = Status("folder") if is_root else None
        self._is_listed = False
        self._children: dict[str, Self] | None = None
        self._shared_digest: str | None = None

    @property
    def status(self) -> Status:
        self._status = self._status or self.store.recall(self.address, self.current_status)
        return self._status

    def current_status(self) -> Status:
        with reaching(self.location):
            try:
                return self.store.status(self.address)
            except FileNotFoundError:
                return Status(None)

    @property
    def kind(self) -> Kind:
        # An index page tells files from folders, but no more, and the rest costs a request.
        return "file" if self._is_listed and self._status is None else self.status.kind

    @property
    def identity(self) -> Hashable:
        return self.store.identity(self)

    @cached_property
    def digest(self) -> str:
        """A hash of this version of the file, as far as the store tells versions apart."""
        return digest([self.identity, self.status.size, self.status.version])

    @property
    def copy_digest(self) -> str:
        """The name of the folder that holds the file's copy."""
        return self._shared_digest or self.store.by_content.get(self.digest, self.digest)

    @property
    def has_version(self) -> bool:
        """Whether a copy can be known to be current. If not, the file must be downloaded again."""
        return bool(self.status.version) or self.copy_digest != self.digest

    def take_version_from(self, sha256: str) -> None:
        """Use the content's checksum as the version, for a store that gives none."""
        self.store.by_content[self.digest] = digest([self.identity, sha256])

    @property
    def path(self) -> Path:
        """The path of this version's copy, so that readers of an old version keep theirs."""
        return self.mirror_of(self)

    def mirror_of(self, above: Node) -> Path:
        """Return the local path of `above`. Remote folder names are kept, for `key=value`."""
        parts = [part for part in above.location.split("/")[2:] if part not in ("", ".", "..")]
        return self.store.folder.joinpath(self.copy_digest, *parts)

    def child(self, name: str) -> Self:
        address = self.store.join(self.address, name)
        return type(self)(self.store, f"{self.location}/{name}", address)

    def children(self, *, descending: bool = False) -> Sequence[Self]:
        if self._children is None:
            with reaching(self.location):
                ask = partial(self.store.listing, self.address, descending)
                listing = self.store.recall((self.address, descending), ask)
            self._children = {}
            for parts, status in listing:
                self._insert(parts, status)
        return [self._children[name] for name in sorted(self._children)]

    def _insert(self, parts: list[str], status: Status | None) -> None:
        node = self
        for depth, name in enumerate(parts, 1):
            # A store may have both an object `a` and objects under `a/`.
            node._status = Status("folder")
            if node._children is None:
                node._children = {}
            if name not in node._children:
                node._children[name] = node.child(name)
            node = node._children[name]
            if depth == len(parts) and node._status != Status("folder"):
                node._status, node._is_listed = status, True


def look_up(nodes: Sequence[RemoteNode]) -> None:
    """Fetch the status of the files that are known only from a web index page."""
    unknown = [node for node in nodes if node._status is None]
    for node, status in zip(unknown, concurrently(lambda node: node.status, unknown), strict=True):
        if status.kind != "file":
            raise MissingFileError(f"{node.location} is listed, but there is no such file")


def keep_together(shards: Sequence[RemoteNode], manifest: RemoteNode) -> None:
    """Give a prepared folder's shards one local folder."""
    look_up(shards)
    # The manifest has the shards' checksums, so it changes when they do.
    versions = [(shard if shard.status.version else manifest).copy_digest for shard in shards]
    shared = digest(versions)
    for shard in shards:
        shard._shared_digest = shared


class Store:
    """An object store. Its driver finds the credentials, and retries what fails."""

    def __init__(self, scheme: str, folder: Path) -> None:
        self.folder = folder
        self._files = self._connect(scheme)
        self._answers = ({} if _pinned is None else _pinned).setdefault(scheme, {})
        #: For each downloaded file that has no version, the digest that its content gives it.
        self.by_content: dict[str, str] = self.recall(None, dict)

    def recall(self, question: Hashable, ask: Callable[[], T]) -> T:
        """Return the store's first answer to `question`, calling `ask` if there is none yet."""
        if question not in self._answers:
            self._answers.setdefault(question, ask())
        answer: T = self._answers[question]
        return answer

    def _connect(self, scheme: str) -> Any:
        import fsspec

        # A remembered listing would hide a change.
        return fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False)

    def root_of(self, url: str) -> tuple[RemoteNode, list[str]]:
        """Return the node at which a search for `url` starts, and the names below it."""
        if redact(url) != url:
            raise SettingsError(f"{redact(url)}: give credentials in the environment, not the URL")
        scheme, _, path = url.partition("://")
        bucket, *parts = path.rstrip("/").split("/")
        return RemoteNode(self, f"{scheme}://{bucket}", bucket, is_root=True), parts

    def join(self, address: str, name: str) -> str:
        return f"{address}/{name}"

    def identity(self, node: RemoteNode) -> Hashable:
        return node.location

    def status(self, address: str) -> Status:
        try:
            status = Status.of(self._files.info(address))
        except PermissionError:
            # A right to `folder/*` does not cover asking whether `folder` is an object.
            with suppress(OSError):
                if self.listing(address, False):
                    return Status("folder")
            raise
        if status.size == 0:  # Some tools mark a folder with an empty object of its name.
            with suppress(PermissionError, FileNotFoundError):
                if self.listing(address, False):
                    return Status("folder")
        return status

    def has_changed(self, node: RemoteNode) -> bool:
        return node.current_status() != node.status

    def listing(self, address: str, descending: bool) -> Listing:
        """List a folder's entries, or with `descending` everything below it."""
        if descending:
            infos = self._files.find(address, detail=True).values()
        else:
            infos = self._files.ls(address, detail=True)
        return [
            (info["name"].removeprefix(f"{address}/").rstrip("/").split("/"), Status.of(info))
            for info in infos
            # An empty object whose name ends in a slash only marks a folder.
            if info["name"].rstrip("/") != address
            and (info["type"] == "directory" or not info["name"].endswith("/"))
        ]

    def read(self, address: str, start: int, end: int) -> bytes:
        return bytes(self._files.cat_file(address, start=start, end=end))

    def download(self, node: RemoteNode, file: BinaryIO, report: Callable[[], None]) -> None:
        """Append the bytes that `file` lacks, calling `report` after each chunk."""
        size = node.status.size or 0
        for start in range(file.tell(), size, CHUNK_BYTES):
            end = min(start + CHUNK_BYTES, size)
            chunk = self.read(node.address, start, end)
            if len(chunk) != end - start:
                return
            file.write(chunk)
            report()


def concurrently(ask: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Map `ask` over `items` on threads, for requests that mostly wait on a server."""
    pool = ThreadPoolExecutor(_CONCURRENT_REQUESTS)
    try:
        return list(pool.map(ask, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turn a driver's errors into ours, without the signed URLs that they quote."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError as error:
        cause = redact(str(error))
        raise MissingFileError(f"{location}: not found: {cause}", path=location) from None
    except Exception as error:
        if getattr(error, "errno", None) in NO_ROOM:  # This machine's fault, not the store's.
            raise
        raise FileError(f"{location}: {redact(str(error)) or type(error).__name__}") from None


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
