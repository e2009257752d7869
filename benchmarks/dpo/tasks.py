"""What run.py does in processes of their own: writing the file, and reading it."""

import io
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

# SD3.5 at 512 × 512.
SHAPES = {
    "img_win_latents": (16, 64, 64),
    "img_lose_latents": (16, 64, 64),
    "prompt_embeds": (333, 4096),
    "negative_prompt_embeds": (333, 4096),
    "pooled_prompt_embeds": (2048,),
    "negative_pooled_prompt_embeds": (2048,),
}
CONFIG = SimpleNamespace(
    in_channels=16,
    patch_size=2,
    pos_embed_max_size=384,
    joint_attention_dim=4096,
    pooled_projection_dim=2048,
)
PAIRS_A_BATCH = 4
# With pyarrow's defaults, which pandas uses, so many embeddings make one page of 400 MB.
ROWS_A_GROUP = 150

Batches = Iterator[list[torch.Tensor]]


def write_file(path: Path, gigabytes: float) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from trainer.recipes.dpo.data import encode_tensor

    torch.manual_seed(0)
    pool, mask = torch.randn(1 << 25).bfloat16(), encode_tensor(torch.ones(333, dtype=torch.int32))

    def cell(shape: tuple[int, ...]) -> bytes:
        start = int(torch.randint(1 << 24, ()))
        return encode_tensor(pool[start : start + torch.Size(shape).numel()].view(shape))

    def group(rows: int) -> pa.Table:
        same = {"prompt": [{"role": "user", "content": "a kite"}], "prompt_embeds_mask": mask}
        same |= {"img_win": "win.png", "img_lose": "lose.png"}
        columns = {
            name: pa.array([cell(shape) for _ in range(rows)]) for name, shape in SHAPES.items()
        }
        return pa.table(columns | {name: [value] * rows for name, value in same.items()})

    sample = group(1)
    total = round(gigabytes * 1e9 / sample.nbytes)
    with pq.ParquetWriter(path, sample.schema) as writer:
        for start in range(0, total, ROWS_A_GROUP):
            writer.write_table(group(min(ROWS_A_GROUP, total - start)))


def with_tokenstream(path: Path) -> Batches:
    from tokenstream import Stream
    from trainer.recipes.dpo.data import PairReader

    reader = PairReader(CONFIG, branches=2)
    options = {"column": "img_win", "objects": reader.columns, "cache_dir": path.parent / "cache"}
    stream = Stream(path, batch_size=PAIRS_A_BATCH, threads=1, **options)
    micro_batches = (reader.read(stream, batch, PAIRS_A_BATCH)[0] for batch in stream)
    return ([p.latents, p.prompts.tokens, p.prompts.pooled] for p in micro_batches)


def with_pandas(path: Path, **options: Any) -> Batches:
    import pandas as pd

    frame = pd.read_parquet(path, **options)

    def batch(rows: torch.Tensor) -> list[torch.Tensor]:
        cells = ([frame.at[row, name] for row in rows.tolist()] for name in SHAPES)
        load = partial(torch.load, map_location="cpu", weights_only=True)
        return [torch.stack([load(io.BytesIO(cell)) for cell in column]) for column in cells]

    return map(batch, torch.randperm(len(frame)).split(PAIRS_A_BATCH))


LOADERS: dict[str, Callable[[Path], Batches]] = {
    "tokenstream, first use": with_tokenstream,
    "tokenstream": with_tokenstream,
    "pandas": with_pandas,
    "pandas, Arrow-backed": partial(with_pandas, dtype_backend="pyarrow"),
}


def measure(loader: str, path: Path) -> dict[str, float]:
    started = time.perf_counter()
    batches, checksum = LOADERS[loader](path), 0
    opened = time.perf_counter()
    for tensors in batches:
        checksum += sum(int(tensor.view(torch.int16)[..., -1].sum()) for tensor in tensors)
    return {
        "open": opened - started,
        "epoch": time.perf_counter() - opened,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "checksum": checksum,
    }


if __name__ == "__main__":
    task, file, gigabytes = sys.argv[1:]
    if task == "write":
        write_file(Path(file), float(gigabytes))
    else:
        print(json.dumps(measure(task, Path(file))))
