"""`tokenstream inspect`: counts, duplicates, quantiles and lengths of a source's rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tokenstream._data import Data, Stages
from tokenstream._errors import writing
from tokenstream._tables import main_values, mark_repeats, tables
from tokenstream._tokenizer import Tokenizer

QUANTILES = {"min": 0, "p1": 1, "p10": 10, "p25": 25, "p50": 50, "p75": 75}
QUANTILES |= {"p90": 90, "p99": 99, "max": 100}
_BINS = 12


def inspect(
    data: Data, tokenizer: Tokenizer | None, max_length: int | None, sample: int, stages: Stages
) -> dict[str, Any]:
    """Report on the data. Counts are exact; quantiles and lengths use about `sample` rows."""
    numeric = [name for name, kind in data.kinds.items() if kind in ("int", "float")]
    scores: dict[str, list[NDArray[np.float64]]] = {n: [] for n in numeric if n != data.column}
    lengths: list[NDArray[np.int64]] = []
    random = np.random.default_rng(0)

    def values_while_sampling() -> Iterator[pl.Series]:
        for table in tables(data, [data.column, *scores], stages("Reading")):
            chosen = table.filter(random.random(len(table)) < sample / data.kept)
            for name, chunks in scores.items():
                chunks.append(chosen[name].cast(pa.float64(), safe=False).to_numpy())
            lengths.append(_lengths(main_values(data, chosen), tokenizer))
            yield main_values(data, table)

    with (
        writing(f"scratch files in {tempfile.gettempdir()}", "set TMPDIR to a folder with room"),
        tempfile.TemporaryDirectory(prefix="tokenstream-") as scratch,
    ):
        duplicates = int(mark_repeats(values_while_sampling(), Path(scratch)).sum())

    counts = np.concatenate([np.empty(0, np.int64), *lengths])
    truncated = float(np.mean(counts > max_length)) if max_length and len(counts) else None
    return {
        "files": len(data.files),
        "column": data.column,
        "schema": data.kinds,
        "rows": sum(file.rows for file in data.files),
        "kept": data.kept,
        **data.skipped,
        "duplicates": duplicates,
        "sampled": len(counts),
        "quantiles": {
            name: _quantiles(np.concatenate([[], *chunks])) for name, chunks in scores.items()
        },
        "lengths": {
            "unit": "tokens" if tokenizer or data.holds_ids else "characters",
            "quantiles": _quantiles(counts),
            "histogram": _histogram(counts),
            "max_length": max_length,
            "truncated_share": truncated,
        },
    }


def _lengths(values: pl.Series, tokenizer: Tokenizer | None) -> NDArray[np.int64]:
    if values.dtype != pl.String:
        return values.list.len().to_numpy().astype(np.int64)
    if tokenizer is None:
        return values.str.len_chars().to_numpy().astype(np.int64)
    _, offsets = tokenizer.native.encode(values.to_list(), None)
    return np.diff(offsets).astype(np.int64)


def _quantiles(values: NDArray[Any]) -> dict[str, float] | None:
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    return dict(
        zip(QUANTILES, np.percentile(values, list(QUANTILES.values())).tolist(), strict=True)
    )


def _histogram(lengths: NDArray[np.int64]) -> list[dict[str, int]]:
    """Count lengths in even bins, of which the last also takes the longest hundredth."""
    if not len(lengths):
        return []
    least, most = int(lengths.min()), int(lengths.max())
    width = int(np.percentile(lengths, 99) - least) // _BINS + 1
    counts = np.bincount(np.minimum((lengths - least) // width, _BINS - 1)).tolist()
    starts = [least + width * number for number in range(len(counts))]
    ends = [*(start - 1 for start in starts[1:]), most]
    return [{"from": a, "to": b, "rows": n} for a, b, n in zip(starts, ends, counts, strict=True)]
