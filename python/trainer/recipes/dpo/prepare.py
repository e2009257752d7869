"""From a table of prompts and pictures to verl-omni's preference parquet."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import tokenstream
from trainer.compute.world import World
from trainer.data.rows import blaming_place, read_table
from trainer.errors import UserError
from trainer.io.files import atomically
from trainer.io.pictures import UnusableError, read_picture
from trainer.io.terminal import log, progress_bar
from trainer.models.sd3.family import latent_side
from trainer.models.sd3.folder import Autoencoder, PromptEncoder, SD3Folder
from trainer.recipes.dpo.data import SCORES, checked_scores, encode_tensor

_SPELLINGS = {
    "img_win": ("img_win", "winner", "win", "chosen", "win_image", "winning_image"),
    "img_lose": ("img_lose", "loser", "lose", "rejected", "lose_image", "losing_image"),
}
_EMBEDDINGS = ("prompt_embeds", "prompt_embeds_mask", "pooled_prompt_embeds")
_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
_SCHEMA = pa.schema(
    {
        "data_source": pa.string(),
        **dict.fromkeys(("prompt", "negative_prompt"), _MESSAGES),
        **dict.fromkeys(_SPELLINGS, pa.string()),
        **dict.fromkeys(("img_win_latents", "img_lose_latents", *_EMBEDDINGS), pa.binary()),
        **{f"negative_{name}": pa.binary() for name in _EMBEDDINGS},
        **dict.fromkeys(SCORES, pa.float64()),
        "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
        "extra_info": pa.struct(
            {
                "split": pa.string(),
                "index": pa.int64(),
                "raw_prompt": pa.string(),
                "raw_negative_prompt": pa.string(),
            }
        ),
    }
)
# Small row groups keep the pages small for other readers too.
_ROWS_A_GROUP = 8


@dataclass(frozen=True, kw_only=True)
class Encoding:
    model: str
    height: int = 512
    width: int = 512
    negative_prompt: str = " "
    t5_positions: int = 256
    seed: int = 0
    device: str = "auto"


@dataclass(frozen=True)
class Preference:
    # Where it came from, for messages.
    place: Callable[[], str]
    prompt: str
    winner: Path
    loser: Path
    scores: tuple[float, float] = (1.0, 0.0)
    negative_prompt: str | None = None


def prepare(table: str | Path, output: Path, encoding: Encoding, text_encoding: str | None) -> None:
    table = table.expanduser() if isinstance(table, Path) else table
    output, source = output.expanduser(), Path(tokenstream.redact(str(table))).stem
    if output.exists():
        raise UserError(f"{output} exists. Choose another --output.")
    if output.suffix.lower() not in (".parquet", ".pq"):
        raise UserError(f"--output must end in .parquet for training to read it, unlike {output}.")
    write_pairs(_read_table(table, text_encoding), output, encoding, source)


def write_pairs(
    preferences: Sequence[Preference], output: Path, encoding: Encoding, source: str
) -> None:
    rows = _encoded_rows(preferences, output, encoding)
    # Statistics would copy whole cells into the footer, which every reader loads.
    with (
        atomically(output) as temporary,
        pq.ParquetWriter(temporary, _SCHEMA, write_statistics=False) as writer,
    ):
        while group := [
            {"data_source": source, **row} for row in itertools.islice(rows, _ROWS_A_GROUP)
        ]:
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
    log.info(f"Wrote {len(preferences):,} pairs to {output}")


def _read_table(table: str | Path, text_encoding: str | None) -> list[Preference]:
    """Read and check every row before any model loads. Pictures are relative to the table."""
    columns = [*itertools.chain(*_SPELLINGS.values()), *SCORES, "negative_prompt"]
    preferences = []
    for row in read_table(table, "prompt", columns, text_encoding):
        with blaming_place(row.place):
            winner, loser = (row.file(names, "picture") for names in _SPELLINGS.values())
            scores = checked_scores(row.cells)
        negative = str(row.cells["negative_prompt"] or "") or None
        preferences.append(pair := Preference(row.place, row.text, winner, loser, scores, negative))
        for path in (winner, loser):
            # Decoding is quick beside encoding, whose hours one damaged file would waste.
            _picture(pair, path)
    return preferences


def _encoded_rows(
    preferences: Sequence[Preference], output: Path, encoding: Encoding
) -> Iterator[dict[str, Any]]:
    base, device = SD3Folder(encoding.model), World.from_environment(encoding.device).device
    autoencoder = Autoencoder(base, device)
    for name in ("height", "width"):
        latent_side(name, getattr(encoding, name), autoencoder, base)
    encoder = PromptEncoder(base, device, encoding.t5_positions)
    generator = torch.Generator().manual_seed(encoding.seed)
    size = encoding.width, encoding.height

    @functools.lru_cache(maxsize=4)
    def embeddings(prompt: str) -> list[bytes]:
        tokens, pooled = encoder(prompt)
        mask = torch.ones(len(tokens), dtype=torch.int32)
        return [encode_tensor(tensor) for tensor in (tokens.bfloat16(), mask, pooled.bfloat16())]

    with progress_bar("encoding", len(preferences)) as advance:
        for index, pair in enumerate(preferences):
            prompt, negative = pair.prompt, pair.negative_prompt or encoding.negative_prompt
            row: dict[str, Any] = dict(zip(SCORES, pair.scores, strict=True))
            for name, path in (("img_win", pair.winner), ("img_lose", pair.loser)):
                picture = _picture(pair, path).resize(size, Image.Resampling.LANCZOS)
                latent = autoencoder.encode(np.asarray(picture), generator)
                row[name] = os.path.relpath(path, output.parent)
                row[f"{name}_latents"] = encode_tensor(latent.bfloat16())
            for prefix, text in (("", prompt), ("negative_", negative)):
                row[f"{prefix}prompt"] = [
                    {"role": "system", "content": ""},
                    {"role": "user", "content": text},
                ]
                row |= zip((prefix + name for name in _EMBEDDINGS), embeddings(text), strict=True)
            row["reward_model"] = {"style": "model", "ground_truth": prompt}
            raw = {"raw_prompt": prompt, "raw_negative_prompt": negative}
            yield {**row, "extra_info": {"split": output.stem, "index": index, **raw}}
            advance()


def _picture(pair: Preference, path: Path) -> Image.Image:
    try:
        return read_picture(path)
    except UnusableError as error:
        cause = error.why.removeprefix("it cannot be read: ")
        raise UserError(f"{pair.place()}: {path} cannot be read as a picture: {cause}.") from None
