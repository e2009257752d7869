"""From a table of audio files and transcripts to shards."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.compute.world import World
from trainer.data.rows import Row, blaming_place, read_table
from trainer.errors import UserError
from trainer.io.files import require_unused
from trainer.io.terminal import log, progress_bar
from trainer.models.omnivoice.codec import Codec, locate_codec
from trainer.models.omnivoice.inputs import Utterance
from trainer.models.omnivoice.provenance import DataCodec
from trainer.recipes.tts.shards import DATA_CONFIG, Record, write_shards

_AUDIO_COLUMNS = ("audio_path", "audio", "path", "file_name", "wav")
_TEXT_FIELDS = ("language_id", "instruct", "text_pinyin")
_CLEAN_START = "clean_start_token_idx"


@dataclass(frozen=True)
class _Clip:
    place: Callable[[], str]
    path: Path
    label: dict[str, Any]


def prepare(
    table: str | Path,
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
        write_shards(output, splits, shard_size, DataCodec.of(codec))
    log.info(f"Wrote {len(clips):,} samples. Their data config is {output / DATA_CONFIG}")


def _encoded(clip: _Clip, codec: Codec) -> Record:
    try:
        codes, seconds = codec.encode_file(clip.path)
        Utterance.from_label(clip.label, codes.shape[1])
    except (UserError, ValueError) as error:
        raise UserError(f"{clip.place()}: {error}") from None
    return Record(clip.label, codes, seconds)


def _read_table(table: str | Path, encoding: str | None) -> list[_Clip]:
    """Every row, checked before the codec loads."""
    columns = ["id", *_AUDIO_COLUMNS, *_TEXT_FIELDS, _CLEAN_START]
    clips: dict[str, _Clip] = {}
    for row in read_table(table, "text", columns, encoding):
        with blaming_place(row.place):
            path = row.file(_AUDIO_COLUMNS, "audio file")
            label = _label(row, path)
            if earlier := clips.get(label["id"]):
                raise ValueError(f"the id {label['id']!r} is also that of {earlier.place()}")
        clips[label["id"]] = _Clip(row.place, path, label)
    return list(clips.values())


def _label(row: Row, path: Path) -> dict[str, Any]:
    given = {name: str(value).strip() for name, value in row.cells.items() if value is not None}
    name = given.get("id") or f"{row.number:09d}"
    if "/" in name or not name.isprintable():
        raise ValueError(f"the id {name!r} cannot be the name of a file")
    label: dict[str, Any] = {"id": name, "audio_path": str(path), "text": row.text}
    label |= {field: given[field] for field in _TEXT_FIELDS if given.get(field)}
    if start := given.get(_CLEAN_START):
        if not start.removesuffix(".0").isdecimal():
            raise ValueError(f"{_CLEAN_START} must be a whole number, not {start!r}")
        label[_CLEAN_START] = int(float(start))
    return label
