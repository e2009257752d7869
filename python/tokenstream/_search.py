"""Finds the data files behind one name: a file, a folder or a glob."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tokenstream import _manifest, _names
from tokenstream._errors import DataError, FileError, MissingFileError
from tokenstream._manifest import Manifest
from tokenstream._messages import is_url, redact
from tokenstream._mirror import Mirror
from tokenstream._nodes import LocalNode, Node, glob, is_pattern
from tokenstream._remote import RemoteNode, keep_together


@dataclass
class Found:
    #: What the user wrote, less credentials.
    name: str
    files: list[Node] = field(default_factory=list)
    #: The prepared folders, by where they are read.
    manifests: dict[Path, Manifest] = field(default_factory=dict)
    #: The other folders that were searched, each with its files.
    searched: list[tuple[Node, list[Node]]] = field(default_factory=list)
    #: Files that are not read, yet may hold rows.
    left_out: list[Node] = field(default_factory=list)

    def folders(self) -> Iterator[Path]:
        """Yield the searched folders' local paths. A remote folder has one for each file."""
        for folder, files in self.searched:
            if isinstance(folder, LocalNode):
                yield folder.path
            yield from (file.mirror_of(folder) for file in files if isinstance(file, RemoteNode))


def matches(name: str, mirror: Mirror) -> tuple[list[Node], bool]:
    """Return what is at `name`, and whether it was taken for a glob."""
    if is_url(name):
        root, parts = mirror.root_of(name)
        nodes = glob(root, parts)
        is_named = [node.location for node in nodes] == ["/".join([root.location, *parts])]
        return nodes, any(map(is_pattern, parts)) and not is_named
    path = Path(name).expanduser().absolute()
    if (node := LocalNode(str(path))).kind:
        return [node], False
    if not is_pattern(name):
        return [], False
    # The working directory's own name is no pattern.
    start = Path(path.anchor) if name.startswith(("/", "~")) else Path.cwd()
    return glob(LocalNode(str(start)), path.relative_to(start).parts), True


class Search:
    def __init__(self, name: str, mirror: Mirror) -> None:
        self.found, self._mirror = Found(redact(name)), mirror
        nodes, is_glob = matches(name, mirror)
        if is_glob:
            self._add_matches(nodes)
        elif nodes:
            self._add(nodes[0])
        if not self.found.files:
            cause = "no data file matches" if is_glob else "no such file or folder"
            raise MissingFileError(f"{self.found.name}: {cause}", path=self.found.name)
        self._refuse_json_shards()

    def _add(self, node: Node) -> None:
        if node.kind == "file":
            self.found.files.append(node)
        elif node.kind == "folder":
            self._add_folder(node)
        elif node.kind:
            raise FileError(f"{node.location} is a pipe or a device; shuffling needs a file")
        else:
            raise MissingFileError(f"{node.location} is a link to nothing")

    def _add_matches(self, nodes: list[Node]) -> None:
        if "**" in self.found.name:  # It matches a folder as well as its files.
            nodes = [node for node in nodes if node.kind != "folder"]
        wanted = [node for node in nodes if not _names.CLUTTER.fullmatch(node.name)]
        chosen = [node for node in wanted if node.kind == "folder" or _names.is_data(node.name)]
        # With no usual name among them, the glob means them all.
        chosen = chosen or [node for node in wanted if not _names.is_badly_packed(node.name)]
        self._leave_out(nodes, chosen)
        for node in chosen:
            self._add(node)

    def _add_folder(self, folder: Node) -> None:
        files, left_out = len(self.found.files), len(self.found.left_out)
        self._walk(folder, ())
        if Path(folder.location) not in self.found.manifests:
            self.found.searched.append((folder, self.found.files[files:]))
        if len(self.found.files) == files:
            others = self.found.left_out[left_out:]
            raise MissingFileError(
                f"{folder.location} holds no csv, tsv, txt, jsonl or parquet files; a glob can "
                f"name others{f', such as {others[0].name}' if others else ''}",
                path=self.found.name,
            )

    def _walk(self, folder: Node, ancestors: tuple[Hashable, ...]) -> None:
        if folder.identity in ancestors:
            return
        children = folder.children(descending=True)
        if self._add_prepared(folder, {node.name: node for node in children}):
            return
        chosen = [
            node
            for node in children
            if not _names.CLUTTER.fullmatch(node.name)
            and (_names.is_data(node.name) or node.kind == "folder")
        ]
        self._leave_out(children, chosen)
        for node in chosen:
            if node.kind == "folder":
                self._walk(node, (*ancestors, folder.identity))
            else:
                self._add(node)

    def _add_prepared(self, folder: Node, children: dict[str, Node]) -> bool:
        listing = children.get(_manifest.NAME)
        if listing is None or listing.kind != "file":
            return False
        self._mirror.fetch([listing])
        if not (manifest := Manifest.find(listing.path.parent)):
            return False
        for name in (shard.name for shard in manifest.shards if shard.name not in children):
            cause = "the manifest lists this shard, but it is missing"
            raise MissingFileError(f"{folder.child(name).location}: {cause}")
        shards = [children[shard.name] for shard in manifest.shards]
        if isinstance(listing, RemoteNode):
            keep_together([shard for shard in shards if isinstance(shard, RemoteNode)], listing)
        self.found.files += shards
        self.found.manifests[(shards or [listing])[0].path.parent] = manifest
        return True

    def _leave_out(self, nodes: Sequence[Node], chosen: Sequence[Node]) -> None:
        """Record the unchosen files that may hold rows, so that the user can be warned."""
        if len(chosen) == len(nodes):
            return
        read = _by_folder(chosen)
        for folder, files in _by_folder(nodes).items():
            kept = read.get(folder, {})
            others = sorted(files.keys() - kept.keys())
            for name in others:
                if _names.is_badly_packed(name) and _names.unpacked(name) not in files:
                    cause = "only gzip and zstd compression can be read"
                    raise DataError(f"{files[name].location}: {cause}")
            self.found.left_out += [files[name] for name in _names.may_hold_rows(others, kept)]

    def _refuse_json_shards(self) -> None:
        """Refuse to leave out several compressed `.json` files, which are likely the data."""
        shards = [node for node in self.found.left_out if _names.is_packed_json(node.name)]
        if len(shards) > 1:
            raise DataError(
                f"{self.found.name} holds {len(shards):,} files such as {shards[0].name} beside "
                f"others such as {self.found.files[0].name}; name each kind that you want "
                f"with a glob of its own, such as *{''.join(Path(shards[0].name).suffixes[-2:])}"
            )


def _by_folder(nodes: Iterable[Node]) -> dict[str, dict[str, Node]]:
    files: dict[str, dict[str, Node]] = {}
    for node in nodes:
        if node.kind != "folder":
            files.setdefault(node.location.removesuffix(node.name), {})[node.name] = node
    return files
