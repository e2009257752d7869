"""Generated files of Koala-36M's shape, each made once and kept in a working folder."""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from huggingface_hub import hf_hub_download

ROWS = 400_000
SHORT_ROWS = 36_000_000
CLIPS_A_VIDEO = 20
_WORDS_A_CAPTION = 200
_INVENTED_WORDS = 1_000_000
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WRITERS: dict[str, Callable[[pl.DataFrame, Path], object]] = {
    "csv": pl.DataFrame.write_csv,
    "csv.zst": partial(pl.DataFrame.write_csv, compression="zstd"),
    "jsonl": pl.DataFrame.write_ndjson,
    "parquet": pl.DataFrame.write_parquet,
}


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def _made(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not path.exists():
            draft = path.with_name(f".{name}")
            write(draft)
            draft.rename(path)
        return path

    def tokenizer(self) -> Path:
        """GPT-2's vocabulary under Qwen's normaliser and split rule."""

        def write(path: Path) -> None:
            original = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
            spec = json.loads(original.read_bytes())
            split = {"pattern": {"Regex": _QWEN_SPLIT}, "behavior": "Isolated", "invert": False}
            to_bytes = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
            steps = [{"type": "Split", **split}, {"type": "ByteLevel", **to_bytes}]
            spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
            spec["normalizer"] = {"type": "NFC"}
            spec["model"]["type"] = "BPE"
            path.write_text(json.dumps(spec))

        return self._made("tokenizer.json", write)

    def csv(self) -> Path:
        """`ROWS` rows, sorted by source video."""

        def write(path: Path) -> None:
            random = np.random.default_rng(0)
            words = _vocabulary(self.tokenizer(), random)
            with path.open("wb") as file:
                for first in range(0, ROWS, 20_000):
                    rows = _rows(np.arange(first, first + 20_000), words, random)
                    rows.write_csv(file, include_header=first == 0)

        return self._made("koala.csv", write)

    def parquet(self) -> Path:
        return self._made("koala.parquet", lambda path: pl.scan_csv(self.csv()).sink_parquet(path))

    def split(self, format: str, files: int = 10, captions: str = "long") -> Path:
        """A folder with half of `csv`'s rows, and "long", "short" or "Chinese" captions."""

        def write(folder: Path) -> None:
            folder.mkdir(exist_ok=True)
            rows = pl.read_csv(self.csv()).head(ROWS // 2)
            if captions == "short":
                rows = rows.with_columns(pl.col("caption").str.head(60))
            elif captions == "Chinese":
                rows = rows.with_columns(caption=_chinese(len(rows), np.random.default_rng(1)))
            for number, part in enumerate(rows.iter_slices(len(rows) // files)):
                _WRITERS[format](part, folder / f"{number}.{format}")

        return self._made(f"{files}-{captions}-{format.replace('.', '-')}", write)

    def copies(self, gigabytes: int) -> list[Path]:
        """Copies of `csv`, to about that size."""
        count = round(gigabytes * 1e9 / self.csv().stat().st_size)
        return [
            self._made(f"copy-{number}.csv", lambda path: shutil.copyfile(self.csv(), path))
            for number in range(count)
        ]

    def short_rows(self) -> list[Path]:
        """Ten files with as many rows as Koala-36M."""
        ids = pl.int_range(SHORT_ROWS // 10)
        rows = pl.select(videoID=ids, caption=pl.format("clip {}", ids), eager=False)
        return [self._made(f"short-{number}.csv", rows.sink_csv) for number in range(10)]


def _vocabulary(tokenizer: Path, random: np.random.Generator) -> pl.Series:
    """GPT-2's whole words, commonest first, then a long tail of invented ones."""
    vocab = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    tokens = sorted(vocab, key=vocab.get)
    words = pl.Series([token[1:] for token in tokens if re.fullmatch("Ġ[A-Za-z]{3,}", token)])
    endings = pl.Series([t for t in tokens if t.isascii() and t.isalpha() and t.islower()][:5000])
    stems = words.gather(random.integers(len(words), size=_INVENTED_WORDS))
    invented = stems + endings.gather(random.integers(len(endings), size=_INVENTED_WORDS))
    # A few have accents, which are off any fast path for ASCII.
    accented = pl.Series(random.random(_INVENTED_WORDS) < 0.01)
    return pl.concat([words, invented.str.replace("e", "é").zip_with(accented, invented)])


def _chinese(rows: int, random: np.random.Generator) -> pl.Series:
    """Captions of 150 characters, drawn by Zipf's law, with a comma for every twelfth or so."""
    points = 0x4E00 + random.zipf(1.2, (rows, 150)) % 5000
    points[random.random(points.shape) < 1 / 12] = ord("\N{FULLWIDTH COMMA}")
    return pl.Series(points.astype(np.uint32).view("U150")[:, 0])


def _rows(ids: np.ndarray, words: pl.Series, random: np.random.Generator) -> pl.DataFrame:
    lengths = random.normal(_WORDS_A_CAPTION, 40, len(ids)).clip(20).astype(int)
    # Zipf's law, with an exponent of 1.2.
    top, bottom = 3.0**-0.2, (len(words) + 2.0) ** -0.2
    ranks = (random.uniform(bottom, top, lengths.sum()) ** -5 - 3).astype(int)
    signs = pl.Series(["", ",", ".", "'s", '"', ".\n"])
    after = random.choice(len(signs), len(ranks), p=[0.8745, 0.07, 0.05, 0.004, 0.001, 0.0005])
    text = pl.DataFrame({"row": np.repeat(ids, lengths), "word": words[ranks] + signs[after]})
    captions = text.group_by("row", maintain_order=True).agg(pl.col("word").str.join(" "))["word"]
    video, clip = pl.lit(pl.Series(ids // CLIPS_A_VIDEO)), pl.lit(pl.Series(ids % CLIPS_A_VIDEO))
    return pl.select(
        videoID=pl.format("v{}_{}", video, clip),
        url=pl.format("https://example.com/watch?v={}", video),
        timestamp=pl.format("['0:{}:10.000', '0:{}:19.500']", clip, clip),
        caption=captions,
        clarity_score=random.random(len(ids)).round(6),
        aesthetic_score=random.normal(4.5, 0.6, len(ids)).round(6),
        motion_score=random.exponential(20, len(ids)).round(6),
        video_training_suitability_score=random.normal(4, 0.5, len(ids)).round(6),
    )
