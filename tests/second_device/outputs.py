"""Whether two folders hold the same results, but for rounding."""

import json
import wave

import av
import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageSequence
from safetensors.torch import load_file

from tests.dpo.support import tensor
from tests.training.support import TIMINGS

_OF_PATHS_AND_CHECKSUMS = ("manifest.json", "data_config.json", "train_config.json")
_OF_THIS_COPY = {"index", "_receipts", "_encoding.json"}


def assert_same_outputs(folder, reference):
    ours, theirs = _results(folder), _results(reference)
    assert ours
    _assert_close(ours, theirs, "")


def _results(folder):
    files = [path for path in folder.rglob("*.*") if path.suffix in _READERS]
    files = [path for path in files if path.name not in _OF_PATHS_AND_CHECKSUMS]
    files = [path for path in files if not _OF_THIS_COPY & set(path.relative_to(folder).parts)]
    return {str(path.relative_to(folder)): _READERS[path.suffix](path) for path in files}


def _assert_close(ours, theirs, place):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), place
        for name in theirs.keys() - set(TIMINGS):
            _assert_close(ours[name], theirs[name], f"{place}/{name}")
    elif isinstance(theirs, list):
        _assert_close(dict(enumerate(ours)), dict(enumerate(theirs)), place)
    elif isinstance(theirs, bytes):
        _assert_close(tensor(ours), tensor(theirs), place)
    elif isinstance(theirs, float | np.ndarray | torch.Tensor):
        atol = 1 if getattr(theirs, "dtype", None) == np.uint8 else 1e-4
        torch.testing.assert_close(
            ours, theirs, rtol=1e-3, atol=atol, equal_nan=True, msg=lambda why: f"{place}: {why}"
        )
    else:
        assert ours == theirs, place


def _picture(path):
    with Image.open(path) as picture:
        return np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(picture)])


def _video(path):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def _sound(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(-1), "<i2") / 2**15


_READERS = {
    ".json": lambda path: json.loads(path.read_text()),
    ".jsonl": lambda path: list(map(json.loads, path.read_text().splitlines())),
    ".safetensors": load_file,
    ".parquet": lambda path: pq.read_table(path).to_pydict(),
    ".npy": np.load,
    ".png": _picture,
    ".gif": _picture,
    ".mp4": _video,
    ".wav": _sound,
}
