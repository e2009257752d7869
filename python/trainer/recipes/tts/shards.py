"""Writing OmniVoice's shards, with their manifests and a data config."""

import io
import itertools
import json
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.io.files import atomically, require_unused, write_json
from trainer.models.omnivoice.inputs import Codes
from trainer.models.omnivoice.provenance import CODEC_FILE, DataCodec

DATA_CONFIG = "data_config.json"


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
    """The folder appears only once it is whole."""
    require_unused(output)
    output = output.resolve()
    # OmniVoice finds only absolute paths from anywhere, but a manifest cannot hold a space.
    home = Path() if any(map(str.isspace, str(output))) else output
    with atomically(output) as draft:
        for name in ("audios", "txts"):
            (draft / name).mkdir(parents=True)
        for split, records in splits.items():
            lines: list[str] = []
            remaining = iter(records)
            while shard := list(itertools.islice(remaining, shard_size)):
                name = f"{split}-{len(lines):06d}"
                tar, labels = f"audios/{name}.tar", f"txts/{name}.jsonl"
                _write_shard(draft / tar, draft / labels, shard)
                seconds = sum(record.seconds for record in shard)
                lines.append(f"{home / tar} {home / labels} {len(shard)} {seconds:.3f}\n")
            (draft / f"{split}.lst").write_text("".join(lines), encoding="utf-8")
        manifests = {split: [{"manifest_path": [str(home / f"{split}.lst")]}] for split in splits}
        write_json(draft / DATA_CONFIG, manifests)
        if codec:
            write_json(draft / CODEC_FILE, asdict(codec))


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
