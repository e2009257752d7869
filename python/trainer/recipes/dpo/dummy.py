"""Something to try the recipe on: a tiny pipeline, and pairs in which red beats blue."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from trainer.io.files import atomically
from trainer.io.terminal import log
from trainer.models.sd3.tiny import write_tiny_pipeline
from trainer.recipes.dpo.prepare import Encoding, Preference, write_pairs

_SOURCE = "tokenstream-trainer dummy pairs"
_THINGS = ("wall", "sky", "door", "flag", "field", "curtain", "kite")


def write_dummy(model: Path, output: Path, pairs: int, size: int) -> None:
    """A pipeline that is there already is used, and a file of real pairs is left alone."""
    model, output = model.expanduser(), output.expanduser()
    if _is_vacant(model):
        write_tiny_pipeline(model)
        log.info(f"Wrote a tiny random pipeline to {model}")
    if output.exists() and not _holds_dummies(output):
        log.warning(f"{output} holds other data, so it stays as it is and no pairs are written.")
        return
    shades, preferences = random.Random(0), []
    for index in range(pairs):
        strong, weak = shades.randint(192, 255), shades.randint(0, 64)
        paths = [
            output.parent / f"{output.stem}-pictures/{index:04d}-{n}.png" for n in ("win", "lose")
        ]
        for path, colour in zip(paths, ((strong, weak, weak), (weak, weak, strong)), strict=True):
            with atomically(path) as draft:
                Image.new("RGB", (size, size), colour).save(draft, "PNG")
        prompt = f"a plain {shades.choice(_THINGS)}"
        preferences.append(Preference(output.as_posix, prompt, paths[0], paths[1]))
    write_pairs(preferences, output, Encoding(model=str(model), height=size, width=size), _SOURCE)


def _is_vacant(model: Path) -> bool:
    if model.exists():
        return model.is_dir() and not any(model.iterdir())
    # A folder with a published model's id as its name would stand in for it in every later run.
    return model.parent != Path("stabilityai")


def _holds_dummies(path: Path) -> bool:
    try:
        return set(pq.read_table(path, columns=["data_source"])[0].to_pylist()) == {_SOURCE}
    except (pa.ArrowException, OSError):
        return False
