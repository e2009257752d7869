"""From a table of audio files and transcripts to shards."""

import functools
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenstream
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.files import require_unused
from trainer.models.omnivoice.codec import Codec, locate_codec
from trainer.models.omnivoice.processor import Utterance
from trainer.recipes.tts.shards import DATA_CONFIG, Record, write_shards
from trainer.terminal import log, progress_bar

_AUDIO_COLUMNS = ("audio_path", "audio", "path", "file_name", "wav")
_TEXT_FIELDS = ("language_id", "instruct", "text_pinyin")
_CLEAN_START = "clean_start_token_idx"


@dataclass(frozen=True)
class _Clip:
    place: Callable[[], str]
    path: Path
    label: dict[str, Any]


def prepare(
    table: Path,
    output: Path,
    *,
    codec: str,
    dev: int,
    shard_size: int,
    encoding: str | None,
    device: str,
) -> None:
    require_unused(output)
    clips = _read_table(table, encoding)
    if dev >= len(clips):
        raise UserError(f"--dev {dev} leaves none of the {len(clips):,} samples to train on.")
    held = set(random.Random(0).sample(range(len(clips)), dev))
    encoder = Codec(locate_codec(codec), World.from_environment(device).device)

    with progress_bar("encoding", len(clips)) as advance:

        def records(is_held: bool) -> Iterator[Record]:
            for number, clip in enumerate(clips):
                if (number in held) == is_held:
                    yield _encoded(clip, encoder)
                    advance()

        splits = {"train": records(False)} | ({"dev": records(True)} if dev else {})
        write_shards(output, splits, shard_size)
    log.info(f"Wrote {len(clips):,} samples. Their data config is {output / DATA_CONFIG}")


def _encoded(clip: _Clip, codec: Codec) -> Record:
    try:
        codes, seconds = codec.encode_file(clip.path)
        Utterance.from_label(clip.label, codes.shape[1])
    except (UserError, ValueError) as error:
        raise UserError(f"{clip.place()}: {error}") from None
    return Record(clip.label, codes, seconds)


def _read_table(table: Path, encoding: str | None) -> list[_Clip]:
    """Every row, checked before the codec loads."""
    if table.is_dir():
        raise UserError(f"{table} is a folder; name the JSON Lines or CSV file in it.")
    names = ["id", *_AUDIO_COLUMNS, *_TEXT_FIELDS, _CLEAN_START]
    stream = tokenstream.Stream(
        table, batch_size=256, column="text", objects=names, shuffle=False, encoding=encoding
    )
    if empty := stream.skipped["empty"]:
        log.warning(f"{table}: rows without a text are left out, {empty:,} in all.")
    clips: dict[str, _Clip] = {}
    for batch in stream:
        for index, (row_id, text) in enumerate(
            zip(batch.row_ids.tolist(), batch.text, strict=True)
        ):
            row = {name: batch.columns[name][index] for name in names}
            place = functools.partial(stream.locate, row_id)
            try:
                path = _audio_path(row, table.parent)
                label = _label(row, text, path, row_id)
                if earlier := clips.get(label["id"]):
                    raise ValueError(f"the id {label['id']!r} is also that of {earlier.place()}")
            except ValueError as error:
                raise UserError(f"{place()}: {error}.") from None
            clips[label["id"]] = _Clip(place, path, label)
    return list(clips.values())


def _audio_path(row: dict[str, Any], folder: Path) -> Path:
    name = next((str(row[name]).strip() for name in _AUDIO_COLUMNS if row[name]), None)
    if not name:
        raise ValueError(f"no audio file under any of the columns {', '.join(_AUDIO_COLUMNS)}")
    portable = os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
    for path in (folder / name, folder / portable, Path(portable)):
        if os.path.isfile(path):  # noqa: PTH113
            return path
    raise ValueError(f"there is no audio file {folder / name}")


def _label(row: dict[str, Any], text: str, path: Path, row_id: int) -> dict[str, Any]:
    given = {name: str(value).strip() for name, value in row.items() if value is not None}
    name = given.get("id") or f"{row_id:09d}"
    if "/" in name or not name.isprintable():
        raise ValueError(f"the id {name!r} cannot be the name of a file")
    label: dict[str, Any] = {"id": name, "audio_path": str(path), "text": text}
    label |= {field: given[field] for field in _TEXT_FIELDS if given.get(field)}
    if start := given.get(_CLEAN_START):
        if not start.removesuffix(".0").isdecimal():
            raise ValueError(f"{_CLEAN_START} must be a whole number, not {start!r}")
        label[_CLEAN_START] = int(float(start))
    return label
