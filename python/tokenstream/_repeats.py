"""Files that a source holds twice, through links, globs or compressed copies."""

import gzip
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

from tokenstream._messages import warn
from tokenstream._names import unpacked
from tokenstream._nodes import Node
from tokenstream._search import Found

_CHUNK_BYTES = 1 << 20


def without_repeats(searches: Sequence[Found]) -> list[Node]:
    """The files of one source. One folder or glob gives a file once; naming it again repeats it."""
    everything = [node for found in searches for node in found.files]
    originals = _originals(everything)
    files, dropped, doubled = [], [], []
    first_seen: dict[Hashable, tuple[str, Node]] = {}
    for found in searches:
        here: dict[Hashable, Node] = {}
        for node in found.files:
            identity = originals.get(node.location, node).identity
            if (earlier := here.setdefault(identity, node)) is not node:
                dropped.append((node, earlier))
                continue
            name, earlier = first_seen.setdefault(identity, (found.name, node))
            if name != found.name:
                doubled.append((node, name, found.name))
            files.append(node)
    if dropped:
        node, earlier = dropped[0]
        _warn(
            f"left out {node.location}, which repeats {earlier.location}{_and_more(dropped)}; "
            "to read both, list both"
        )
    if doubled:
        node, *names = doubled[0]
        _warn(f"{node.location} is read twice, through {' and '.join(names)}{_and_more(doubled)}")
    return files


def _originals(nodes: Sequence[Node]) -> dict[str, Node]:
    """For each compressed copy, such as `a.csv.gz` beside `a.csv`, the file that it is of."""
    namesakes: dict[str, Node] = {}
    originals = {}
    for node in nodes:
        first = namesakes.setdefault(unpacked(node.location), node)
        if first.location != node.location and _have_same_content(first, node):
            originals[node.location] = first
    return originals


def _have_same_content(first: Node, second: Node) -> bool:
    """To the last byte, since one may be the other's beginning, as a cut-off unpacking leaves."""
    import zstandard

    def unpack(node: Node) -> Any:
        packing = node.name.removeprefix(unpacked(node.name)).lower()
        opener = gzip.open if "gz" in packing else zstandard.open if "zst" in packing else open
        return opener(node.path, "rb")

    try:
        with unpack(first) as one, unpack(second) as other:
            while (chunk := one.read(_CHUNK_BYTES)) == other.read(_CHUNK_BYTES):
                if not chunk:
                    return True
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        return False  # The reader will say what is wrong with it.
    _warn(f"{first.location} and {second.location} differ, so both are read")
    return False


def _and_more(cases: Sequence[object]) -> str:
    return f" (and {len(cases) - 1:,} more like it)" if len(cases) > 1 else ""


def _warn(message: str) -> None:
    warn(message, stacklevel=6)
