"""OmniVoice's data format: read a data config, and write shards from a table of audio files."""

import io
import itertools
import json
import random
import tarfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tokenstream
from trainer.compute.world import World
from trainer.config import schema
from trainer.config.schema import Text, Whole
from trainer.data.rows import Row, blaming_place, read_table
from trainer.errors import SettingError, UserError
from trainer.io.files import atomically, read_json, require_unused, write_json
from trainer.io.locations import folder_of, is_url, url_within
from trainer.io.terminal import log, progress_bar
from trainer.models.omnivoice.checkpoint import CODEC_FILE, DataCodec
from trainer.models.omnivoice.codec import Codec, locate_codec
from trainer.models.omnivoice.inputs import Codes, Utterance

_SPLITS = ("train", "dev")
# By each manifest's path or URL.
Repeats = dict[str | Path, int]
DATA_CONFIG = "data_config.json"
_AUDIO_COLUMNS = ("audio_path", "audio", "path", "file_name", "wav")
_TEXT_FIELDS = ("language_id", "instruct", "text_pinyin")
_CLEAN_START = "clean_start_token_idx"


@dataclass(frozen=True, kw_only=True)
class _Entry:
    manifest_path: Text | list[Text]
    repeat: Whole = 1
    # A note for people: each sample's language is in its label.
    language_id: str | None = None


def read_data_config(location: str | Path, cache_dir: str | None = None) -> dict[str, Repeats]:
    """Return the manifests of `train` and `dev`."""
    content = read_json(tokenstream.fetch(location, cache_dir=cache_dir))
    path, folder = tokenstream.redact(str(location)), folder_of(location)
    if unknown := sorted(content.keys() - set(_SPLITS)):
        raise UserError(f"{path}: {unknown[0]!r} is not a split. There can be train and dev.")
    splits = {split: _manifests(path, folder, split, content.get(split) or []) for split in _SPLITS}
    if not splits["train"]:
        raise UserError(f"{path} lists no manifest under train.")
    return splits


def _manifests(path: str, folder: str | Path, split: str, entries: object) -> Repeats:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f'{path}: {split} must be a list of {{"manifest_path": [...]}} objects.')
    repeats: Counter[str | Path] = Counter()
    for number, content in enumerate(entries, 1):
        place = f"{path}, {split} entry {number}"
        if "manifest_path" not in content:
            raise UserError(f"{place} has no manifest_path.")
        try:
            entry = schema.build(_Entry, content)
        except SettingError as error:
            raise UserError(f"{place}: {error}") from None
        names = entry.manifest_path
        for name in [names] if isinstance(names, str) else names:
            repeats[_find(name, folder, place)] += entry.repeat
    return dict(+repeats)


def _find(name: str, folder: str | Path, place: str) -> str | Path:
    if url := name if is_url(name) else url_within(folder, name):
        return url
    for path in (Path(name).expanduser(), Path(folder, name)):
        if path.is_file():
            return path.absolute()
    if Path(name).is_absolute():
        raise UserError(
            f"{place}: there is no file {name}. If the data has moved, change its paths here and "
            "in the manifests."
        )
    raise UserError(f"{place}: there is no file {name}, neither here nor beside the data config.")


@dataclass(frozen=True)
class Record:
    #: With `id` and `text` at least.
    label: dict[str, Any]
    codes: Codes
    seconds: float


def write_shards(
    output: Path,
    splits: Mapping[str, Iterable[Record]],
    shard_size: int,
    codec: DataCodec | None = None,
) -> None:
    """Write shards, manifests and a data config. The folder appears only once it is whole."""
    require_unused(output)
    output = output.resolve()
    # OmniVoice finds only absolute paths from anywhere, but a manifest cannot hold a space.
    home = Path() if any(map(str.isspace, str(output))) else output
    with atomically(output) as temporary:
        for name in ("audios", "txts"):
            (temporary / name).mkdir(parents=True)
        for split, records in splits.items():
            lines: list[str] = []
            remaining = iter(records)
            while shard := list(itertools.islice(remaining, shard_size)):
                name = f"{split}-{len(lines):06d}"
                tar, labels = f"audios/{name}.tar", f"txts/{name}.jsonl"
                _write_shard(temporary / tar, temporary / labels, shard)
                seconds = sum(record.seconds for record in shard)
                lines.append(f"{home / tar} {home / labels} {len(shard)} {seconds:.3f}\n")
            (temporary / f"{split}.lst").write_text("".join(lines), encoding="utf-8")
        manifests = {split: [{"manifest_path": [str(home / f"{split}.lst")]}] for split in splits}
        write_json(temporary / DATA_CONFIG, manifests)
        if codec:
            write_json(temporary / CODEC_FILE, asdict(codec))


def _write_shard(tar_path: Path, labels_path: Path, records: list[Record]) -> None:
    with tarfile.open(tar_path, "w") as tar, labels_path.open("w", encoding="utf-8") as labels:
        for record in records:
            content = io.BytesIO()
            np.save(content, np.ascontiguousarray(record.codes, "<i2"))
            member = tarfile.TarInfo(f"{record.label['id']}.npy")
            member.size = content.tell()
            content.seek(0)
            tar.addfile(member, content)
            sizes = {
                "audio_duration": round(record.seconds, 3),
                "num_tokens": record.codes.shape[1],
            }
            labels.write(json.dumps(record.label | sizes, ensure_ascii=False) + "\n")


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
    """Read and check every row, before the codec loads."""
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
