"""A checkpoint on disk: one safetensors file a rank, and a JSON manifest of who holds what.

Nothing in it is pickled, every file has a checksum, and any number of ranks can read it,
a lone process without a process group included. docs/checkpoints.md describes the format.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from trainer.compute.placement import Weights
from trainer.compute.tensors import is_first_copy, local, local_rows
from trainer.errors import UserError
from trainer.io.files import flush, read_json, set_permissions
from trainer.io.weights import finite
from trainer.runs import migrations
from trainer.runs.folder import MANIFEST


class DamagedCheckpoint(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class State:
    """The tensors and JSON values that one part of a run saves.

    A tensor that is not sharded must be the same on every rank, as must `values`.
    """

    tensors: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A private copy of this rank's share, which can be written while training goes on."""

    rank: int
    tensors: dict[str, torch.Tensor]
    pieces: dict[str, dict[str, Any]]
    values: dict[str, Any]

    @classmethod
    def take(cls, parts: Mapping[str, State], rank: int) -> "Snapshot":
        tensors, pieces = {}, {}
        for part, state in parts.items():
            for name, tensor in state.tensors.items():
                rows = local_rows(tensor)
                if is_first_copy(tensor, rank) and rows.start < rows.stop:
                    key = f"{part}/{name}"
                    tensors[key] = local(tensor).to("cpu", copy=True).contiguous()
                    pieces[key] = {"shape": list(tensor.shape), "rows": [rows.start, rows.stop]}
        values = {part: state.values for part, state in parts.items()}
        return cls(rank, tensors, pieces, json.loads(json.dumps(values)))

    def write(self, folder: Path) -> dict[str, Any]:
        """Write this rank's file, and return its entry for the manifest."""
        path = folder / f"rank-{self.rank:05d}.safetensors"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            save_file(self.tensors, path)
            set_permissions(path, folder.stat().st_mode)
            flush(path)
            return {"name": path.name, "crc32": _checksum(path), "tensors": self.pieces}
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} cannot be written: {error}.") from None


def manifest(step: int, values: dict[str, Any], files: list[dict[str, Any]]) -> dict[str, Any]:
    content = migrations.CHECKPOINT.dump({"step": step, "values": values, "files": files})
    return {**content, "crc32": _content_checksum(content)}


@dataclasses.dataclass(frozen=True)
class _Piece:
    path: Path
    shape: list[int]
    rows: range


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint, or with `within`, one part of it."""

    folder: Path
    step: int
    _manifest: dict[str, Any]
    _pieces: dict[str, list[_Piece]]
    _prefix: str = ""

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        try:
            content = read_json(folder / MANIFEST)
        except UserError as error:
            raise DamagedCheckpoint(str(error)) from None
        migrations.CHECKPOINT.check(content, folder / MANIFEST, DamagedCheckpoint)
        if content.pop("crc32", None) != _content_checksum(content):
            raise DamagedCheckpoint(f"{folder / MANIFEST} does not match its checksum.")
        content = migrations.CHECKPOINT.upgrade(content)
        pieces: dict[str, list[_Piece]] = {}
        for file in content["files"]:
            path = folder / Path(file["name"]).name
            for key, piece in file["tensors"].items():
                pieces.setdefault(key, []).append(
                    _Piece(path, piece["shape"], range(*piece["rows"]))
                )
        return cls(folder, content["step"], content, pieces)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files against their checksums."""
        for file in self._manifest["files"][rank::ranks]:
            path = self.folder / Path(file["name"]).name
            try:
                intact = _checksum(path) == file["crc32"]
            except FileNotFoundError:
                raise DamagedCheckpoint(f"{path} is missing.") from None
            except OSError as error:
                raise UserError(f"{path} cannot be read: {error.strerror}.") from None
            if not intact:
                raise DamagedCheckpoint(f"{path} does not match its checksum.")

    def within(self, part: str) -> "Checkpoint":
        return dataclasses.replace(self, _prefix=f"{self._prefix}{part}/")

    @property
    def values(self) -> dict[str, Any]:
        return self._manifest["values"][self._prefix.rstrip("/")]

    def names(self) -> Iterable[str]:
        prefix = self._prefix
        return [key.removeprefix(prefix) for key in self._pieces if key.startswith(prefix)]

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        try:
            tensor, key = self._read(name, rows), self._prefix + name
        except FileNotFoundError:
            raise UserError(f"{self.folder} was removed or moved while it was read.") from None
        is_weight = key.partition("/")[2].startswith(("weights/", "ema/"))
        return finite(tensor, self.folder, key) if is_weight else tensor

    def _read(self, name: str, rows: slice | None) -> torch.Tensor:
        pieces = self._find(name)
        rows = rows or slice(0, pieces[-1].rows.stop)
        parts = []
        for piece in pieces:
            start, stop = max(rows.start, piece.rows.start), min(rows.stop, piece.rows.stop)
            if start < stop:
                with safe_open(piece.path, "pt") as file:
                    if not piece.shape:
                        return file.get_tensor(self._prefix + name).clone()
                    stored = file.get_slice(self._prefix + name)
                    parts.append(stored[start - piece.rows.start : stop - piece.rows.start])
        return torch.cat(parts)

    def read_into(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Fill this rank's rows of `tensor`, however the writers had split it."""
        if (shape := self._find(name)[0].shape) != list(tensor.shape):
            raise UserError(
                f"{self.folder}: {self._prefix}{name} has shape {shape}, "
                f"but this run needs {list(tensor.shape)}."
            )
        if local(tensor).numel():
            local(tensor).copy_(self.read(name, local_rows(tensor)))
        return tensor

    def _find(self, name: str) -> list[_Piece]:
        if self._prefix + name not in self._pieces:
            raise UserError(f"{self.folder} holds no {self._prefix}{name}.")
        return self._pieces[self._prefix + name]


def overlaid(initial: Weights, trained: Checkpoint | None, prefix: str = "") -> Weights:
    """Read the weights that a learner saved, by their names after `prefix`, or else `initial`."""
    names = {prefix + name: name for name in trained.names()} if trained else {}

    def read(name: str, rows: slice) -> torch.Tensor:
        return trained.read(names[name], rows) if trained and name in names else initial(name, rows)

    return read


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
