"""URSA's part of a report: the student beside its teacher, the pool, and encoded clips."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from trainer.compute.world import World
from trainer.data.encoded_record import RECORD, read_record
from trainer.errors import UserError
from trainer.io.locations import locate_model
from trainer.io.terminal import log
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.blocks import Decoder
from trainer.models.ursa.grids import grid_of
from trainer.recipes.gallery import Gallery, GalleryRequest, Row, spread
from trainer.recipes.ursa.compared_clips import PLAYABLE_SUFFIX, read_compared, write_playable
from trainer.recipes.ursa.distill.pool import Pool
from trainer.recipes.ursa.encode.encoding import encoder_fingerprint
from trainer.recipes.ursa.settings import URSASettings
from trainer.runs.folder import RunFolder


def of_distillation(
    run: RunFolder, settings: URSASettings, request: GalleryRequest
) -> Iterator[Gallery]:
    title = "Teacher and student"
    columns, rows = read_compared(run.samples)
    if rows:
        yield Gallery(title=title, columns=columns, by_step=rows)
    # Earlier releases kept only one picture of all the clips, without their prompts.
    names = (
        re.fullmatch(r"versus-teacher-(\d+)\.(gif|png)", p.name) for p in run.samples.glob("*")
    )
    sheets = {int(name[1]): [Row("", [[run.samples / name[0]]])] for name in names if name}
    if older := {step: sheet for step, sheet in sheets.items() if step not in rows}:
        yield Gallery(title=title, note="These steps' prompts were not stored.", by_step=older)

    pool = Pool(run.path)
    files = [pool.file] if pool.file.exists() else sorted(pool.parts.glob("from-*.parquet"))
    if files and request.count:
        try:
            player = _Player(request.model or settings.base.name, request)
            yield player.gallery("Samples of the pool", files)
        except UserError as error:  # The rest of a run's report needs no model.
            note = f"The pool is not shown: {error} If the teacher has moved, give it as --model."
            log.warning(note)
            yield Gallery(title="Samples of the pool", note=note)


def of_encoded_folder(folder: Path, request: GalleryRequest) -> Gallery | None:
    if not (folder / RECORD).is_file():
        return None
    record = read_record(folder)
    of_runs = [run.base.name for run in request.runs if isinstance(run, URSASettings)]
    models = [request.model] if request.model else list(dict.fromkeys(of_runs))
    advice = "Give the model that `data encode` was given, as --model FOLDER_OR_HUB_ID."
    if not models:
        raise UserError(f"{folder} holds codes, and showing them takes a decoder. {advice}")
    for model in models:
        if (player := _Player(model, request)).has_encoded(record):
            parts = sorted(folder.glob("part-*.parquet"))
            return player.gallery("What the model will see", parts, record.get("verdict"))
    raise UserError(f"{folder} was not encoded by the vae/ of {' or '.join(models)}. {advice}")


class _Player:
    """Turns tables of codes into galleries. It loads the decoder only for clips that are new."""

    def __init__(self, model: str, request: GalleryRequest) -> None:
        self._model, self._request = locate_model(model, only=["vae/*"]), request
        self._vae = DecoderFolder(self._model / "vae")

    def has_encoded(self, record: Mapping[str, Any]) -> bool:
        if record["format_version"] == 1:
            return bool(record["model"] == self._vae.fingerprint())
        encoder = self._vae.load_encoder(torch.device("cpu"))
        return bool(record["model"] == encoder_fingerprint(self._model, encoder))

    def gallery(self, title: str, files: Sequence[Path], verdict: str | None = None) -> Gallery:
        """Decode rows from all over the files. Pairs, which have a `verdict`, get two columns."""
        columns = ("codes_win", "codes_lose") if verdict else ("codes",)
        sizes = [_row_count(file) for file in files]
        wanted, rows = spread(sum(sizes), self._request.count), []
        for file, size, end in zip(files, sizes, itertools.accumulate(sizes), strict=True):
            for index in (row - (end - size) for row in wanted if end - size <= row < end):
                try:
                    cells = _read_row(file, index, ["caption", "shape", *columns])
                    grid = grid_of(np.asarray(cells["shape"]))
                    clips = [[self._clip(np.reshape(cells[name], grid))] for name in columns]
                except (OSError, pa.ArrowException, KeyError, ValueError, IndexError) as error:
                    raise UserError(f"{file}, row {index + 1} cannot be shown: {error}.") from None
                rows.append(Row(cells["caption"], clips))
        return Gallery(
            title=title,
            note=f"{len(rows)} of {sum(sizes):,} rows, decoded from their codes.",
            columns=("winner", "loser") if verdict else (),
            rows=rows,
        )

    def _clip(self, codes: np.ndarray) -> Path:
        def write(path: Path) -> None:
            try:
                write_playable(path, self._decoder.clip(torch.from_numpy(codes)))
            except torch.OutOfMemoryError:
                raise UserError("The decoder is out of memory. Try --device cpu.") from None

        key = [self._digest, codes.shape, hashlib.sha256(codes.tobytes()).hexdigest()]
        return self._request.cached(key, PLAYABLE_SUFFIX, write)

    @cached_property
    def _digest(self) -> str:
        return self._vae.content_digest()

    @cached_property
    def _decoder(self) -> Decoder:
        device = World.from_environment(self._request.device).device
        log.info(f"Decoding clips on {device}. For fewer, lower --clips.")
        return self._vae.load(device)


def _row_count(file: Path) -> int:
    try:
        return int(pq.read_metadata(file).num_rows)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _read_row(path: Path, index: int, columns: list[str]) -> dict[str, Any]:
    """Read one row, from no more than its own row group."""
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        group = 0
        while index >= (size := file.metadata.row_group(group).num_rows):
            index, group = index - size, group + 1
        return dict(file.read_row_group(group, columns).slice(index, 1).to_pylist()[0])
