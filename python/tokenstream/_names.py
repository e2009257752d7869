"""What the names in a folder say: which files are data, and which are missed if left out."""

import re
from collections.abc import Collection, Iterable

from tokenstream import _native

#: Names that folders and globs pass over.
CLUTTER = re.compile(
    r"[._].*|~\$.*|readme.*"
    r"|(licen[cs]e|notice|copying|changelog|citation|requirements|(check|md5|sha\d*)sums?)"
    r"([-. ].*)?\.txt",
    re.IGNORECASE | re.DOTALL,
)
_PACKING = re.compile(r"\.(gz|zst|zstd|bz2|xz|lz4)\Z", re.IGNORECASE)
_MEDIA = re.compile(
    r".*\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic|svg|mp4|m4[av]|mov|mkv|webm|avi|mpe?g"
    r"|wav|mp3|flac|ogg|opus|aac|np[yz]|pth?|safetensors)",
    re.IGNORECASE | re.DOTALL,
)
_HOLDS_NO_ROWS = re.compile(
    r".*\.(md|rst|pdf|html?|cff|py|ipynb|sh|ya?ml|toml|ini|cfg|log|lock|crc|md5|sha\d*|bak|idx)"
    r"|(.*[_.-])?(infos?|config|stats|state|dict|meta(data)?|schema|tokenizer|croissant)\.json"
    r"|(licen[cs]e|notice|copying|changelog|citation|(check|md5|sha\d*)sums?)(-\w+)?"
    r"|makefile|thumbs\.db",
    re.IGNORECASE | re.DOTALL,
)


def unpacked(name: str) -> str:
    """The name without its compression suffix."""
    return _PACKING.sub("", name)


def is_data(name: str) -> bool:
    return _native.is_data_file(name)


def is_badly_packed(name: str) -> bool:
    """Whether it is a data file's name, but for a compression that cannot be read."""
    return is_data(unpacked(name)) and not is_data(name) and not CLUTTER.fullmatch(name)


def is_packed_json(name: str) -> bool:
    return unpacked(name) != name and unpacked(name).lower().endswith(".json")


def may_hold_rows(left_out: Iterable[str], read: Collection[str]) -> list[str]:
    """Those of one folder's files that are not media, documents, or about another file there."""
    left_out = list(left_out)
    described = {_stem(name) for name in (*read, *filter(_MEDIA.fullmatch, left_out))}
    return [name for name in left_out if _stem(name) not in described and _is_suspect(name)]


def _is_suspect(name: str) -> bool:
    if name.startswith((".", "~$")):
        return False
    if CLUTTER.fullmatch(name):
        return is_data(name) and not name.lower().endswith(".txt")
    return not _HOLDS_NO_ROWS.fullmatch(unpacked(name))


def _stem(name: str) -> str:
    stem, _, suffix = unpacked(name).rpartition(".")
    # `part.1` and `rows.jsonl-00001-of-00010` have a number where a suffix would be.
    return stem if stem and suffix.isalnum() and not suffix.isdigit() else name
