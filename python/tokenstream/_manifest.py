"""The manifest that lists and checksums a prepared folder's shards."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tokenstream._errors import DataError, MissingFileError, check_version

# Other tools pass over a name that begins with an underscore, and so can read the whole folder.
NAME = "_manifest.json"
FORMAT = "tokenstream-shards"
VERSION = 1
IDS_COLUMN = "input_ids"


@dataclass(frozen=True)
class Shard:
    name: str
    rows: int
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    column: str
    shards: list[Shard]
    #: The `name`, `fingerprint` and `max_length` behind the ids, if the shards hold any.
    tokenizer: dict[str, Any] | None
    #: The source's fingerprint and the settings, which tell a rerun that its work is done.
    recipe: dict[str, Any]
    dropped: dict[str, int]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def to_json(self) -> str:
        body = {"format": FORMAT, "version": VERSION, **asdict(self)}
        return json.dumps({**body, "checksum": _checksum(body)}, indent=2) + "\n"

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Read the folder's manifest. Return None if it has none, or another tool's."""
        path = folder / NAME
        if not path.is_file():
            return None
        try:
            body = json.loads(path.read_bytes())
            if "shards" not in body and body.get("format") != FORMAT:
                return None
            check_version(f"{path}: the manifest", body["version"], VERSION, DataError)
            if body.pop("checksum") != _checksum(body):
                raise DataError(f"{path}: the manifest does not match its checksum")
            shards = [Shard(**shard) for shard in body["shards"]]
            return cls(body["column"], shards, body["tokenizer"], body["recipe"], body["dropped"])
        except DataError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(f"{path}: the manifest is damaged ({error})") from None

    def paths(self, folder: Path) -> list[Path]:
        """Return the shards' paths, checking that each exists and has the right size."""
        for shard in self.shards:
            path = folder / shard.name
            if Path(shard.name).name != shard.name or not path.is_file():
                raise MissingFileError(f"{path}: the manifest lists this shard, but it is missing")
            if (size := path.stat().st_size) != shard.bytes:
                raise DataError(f"{path}: it has {size} bytes, but the manifest says {shard.bytes}")
        return [folder / shard.name for shard in self.shards]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
