"""Read verl-omni's preference table as streams of checked tensors."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tokenstream
from trainer.compute.world import World
from trainer.config.settings import LoaderSettings
from trainer.data.held_out import HeldOutRows, ScoredRows, check_same_holdout
from trainer.data.memo import scanned
from trainer.data.rows import blaming, rows_of
from trainer.data.streams import open_stream, training_stream
from trainer.io.terminal import log
from trainer.models.sd3.family import Prompts
from trainer.recipes.dpo.settings import DPOSettings

SCORES = ("win_score", "lose_score")
_LATENTS = ("img_win_latents", "img_lose_latents")
_POSITIVE = ("prompt_embeds", "pooled_prompt_embeds")
_NEGATIVE = ("negative_prompt_embeds", "negative_pooled_prompt_embeds")
# verl-omni's format requires these, though they never reach the model.
_UNUSED = ("prompt", "img_lose")
_MASK = "prompt_embeds_mask"
_IF_MISSING = {
    _LATENTS[0]: ". `python -m trainer data dpo` encodes a table of pictures for training",
    **dict.fromkeys(_NEGATIVE, ". Guidance above 1 needs the negatives"),
}
# torch.load would take anything else for one of its older formats.
_ZIP = b"PK\x03\x04"
_ROWS_A_SWEEP = 256


@dataclass(frozen=True)
class Pairs:
    """P pairs, in the types that they were stored in."""

    # [2P, C, h, w]: winner, loser, winner, loser, ...
    latents: Tensor
    prompts: Prompts

    def __len__(self) -> int:
        return len(self.latents) // 2


def checked_scores(row: dict[str, Any]) -> tuple[float, float]:
    """Return a row's scores, which only confirm the order. Absent ones are 1 and 0."""
    win, lose = _score(row, "win_score", 1.0), _score(row, "lose_score", 0.0)
    if win < lose:
        raise ValueError(
            f"win_score {win:g} is below lose_score {lose:g} (absent ones count as 1 and 0)"
        )
    return win, lose


def _score(row: dict[str, Any], name: str, default: float) -> float:
    text = "" if row[name] is None else str(row[name]).strip()
    try:
        score = float(text.replace(",", ".") or default)
    except ValueError:
        raise ValueError(f"{name} is {text!r:.40}, not a number") from None
    return default if math.isnan(score) else score


class PairReader:
    """Decodes rows and checks them against a transformer, for one guidance branch or two."""

    def __init__(self, config: Any, branches: int) -> None:
        self._config, self._branches = config, (_POSITIVE, _NEGATIVE)[:branches]
        embeddings = [name for branch in self._branches for name in branch]
        self.columns = [*_UNUSED, *_LATENTS, *embeddings, _MASK]

    def read(self, stream: tokenstream.Stream, batch: tokenstream.Batch, size: int) -> list[Pairs]:
        """Decode a batch into micro-batches of `size` pairs."""
        decoded: list[dict[str, Tensor]] = []
        for position, (row_id, row) in enumerate(zip(batch.row_ids, rows_of(batch), strict=True)):
            with blaming(stream, row_id):
                decoded.append(self._decode(row))
                first = position - position % size
                for name, tensor in decoded[position].items():
                    if tensor.shape != (other := decoded[first][name].shape):
                        raise ValueError(
                            f"{name} has shape {list(tensor.shape)}, but {list(other)} in "
                            f"{stream.locate(int(batch.row_ids[first]))}. Mixed shapes need "
                            "micro-batches of one pair"
                        )
        return [self._stack(decoded[start : start + size]) for start in range(0, len(batch), size)]

    def _stack(self, rows: Sequence[dict[str, Tensor]]) -> Pairs:
        tokens, pooled = (
            torch.stack([row[name] for name in names for row in rows]).unflatten(0, (-1, len(rows)))
            for names in zip(*self._branches, strict=True)
        )
        latents = torch.stack([row[name] for row in rows for name in _LATENTS])
        return Pairs(latents, Prompts(tokens, pooled))

    def _decode(self, row: dict[str, Any]) -> dict[str, Tensor]:
        for name in self.columns:
            if row[name] is None:
                raise ValueError(f"column {name} is missing or null{_IF_MISSING.get(name, '')}")
        config = self._config
        winner = self._tensor(row, _LATENTS[0], (config.in_channels, "h", "w"), "the model needs")
        patch, most = config.patch_size, config.patch_size * config.pos_embed_max_size
        if any(side % patch or side > most for side in winner.shape[1:]):
            raise ValueError(
                f"{_LATENTS[0]} has shape {list(winner.shape)}, but the model needs sides that "
                f"are multiples of {patch}, up to {most}"
            )
        tokens = self._tensor(
            row, _POSITIVE[0], ("L", config.joint_attention_dim), "the model needs"
        )
        self._tensor(row, _MASK, tokens.shape[:1], f"{_POSITIVE[0]} needs")
        tensors = {_LATENTS[0]: winner, _POSITIVE[0]: tokens}
        tensors[_LATENTS[1]] = self._tensor(row, _LATENTS[1], winner.shape, f"{_LATENTS[0]} has")
        for name, pooled in self._branches:
            if name not in tensors:
                tensors[name] = self._tensor(row, name, tokens.shape, f"{_POSITIVE[0]} has")
            tensors[pooled] = self._tensor(
                row, pooled, (config.pooled_projection_dim,), "the model needs"
            )
        return tensors

    def _tensor(
        self, row: dict[str, Any], name: str, shape: Sequence[int | str], whereas: str
    ) -> Tensor:
        """Decode a cell, and check its shape and values. A name in `shape` stands for any size."""
        try:
            tensor = decode_tensor(row[name])
        except ValueError as error:
            raise ValueError(f"{name} is not a tensor: {error}") from None
        sizes = zip(tensor.shape, shape, strict=False)
        fits = all(
            size > 0 if isinstance(wanted, str) else size == wanted for size, wanted in sizes
        )
        if tensor.ndim != len(shape) or not fits:
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but {whereas} [{wanted}]")
        if tensor.dtype not in (torch.bfloat16, torch.float32):
            tensor = tensor.float()
        # A sum is far quicker than a test of each element, and real values cannot overflow it.
        if not tensor.sum().isfinite():
            raise ValueError(f"{name} holds NaN or infinity")
        return tensor


def encode_tensor(tensor: Tensor) -> bytes:
    file = io.BytesIO()
    # A view would be saved with all of its storage.
    torch.save(tensor.cpu().clone(memory_format=torch.contiguous_format), file)
    return file.getvalue()


def decode_tensor(cell: object) -> Tensor:
    """Read `torch.save`'s bytes or nested lists, executing nothing. Raise ValueError otherwise."""
    if isinstance(cell, list):
        return _from_lists(cell)
    if not isinstance(cell, bytes) or not cell.startswith(_ZIP):
        raise ValueError(f"it holds {cell!r:.40}, not torch.save's bytes or lists of numbers")
    try:
        loaded = torch.load(io.BytesIO(cell), map_location="cpu", weights_only=True)
    except Exception:  # Damage can raise anything, and torch's message advises an unsafe load.
        raise ValueError("it is damaged, or holds objects that are not safe to load") from None
    if not isinstance(loaded, Tensor):
        raise ValueError(f"it holds a {type(loaded).__name__}")
    is_plain = loaded.layout == torch.strided and loaded.is_cpu and not loaded.is_nested
    if not is_plain or loaded.is_quantized or loaded.is_complex():
        raise ValueError("it is not a dense array of real numbers")
    return loaded.detach()


def _from_lists(lists: list) -> Tensor:
    try:
        array = np.array(lists)
    except ValueError:
        raise ValueError("its lists differ in length") from None
    if array.dtype.kind not in "biuf":
        raise ValueError("its lists hold something other than numbers")
    return torch.from_numpy(array.astype(np.float32))


class PairData:
    def __init__(self, settings: DPOSettings, config: Any) -> None:
        self._settings, self._dpo = settings, settings.dpo
        self.reader = PairReader(config, settings.dpo.branches)
        self._training_options: dict[str, Any] = {
            "objects": self.reader.columns,
            "shuffle": settings.dpo.shuffle,
            "holdout": settings.evaluation.holdout,
        }

    def training(self, world: World) -> tokenstream.Stream:
        """Open the stream of one batch per update, whose order is the same on any world size."""
        dpo, settings = self._dpo, self._settings
        _check_scores(dpo.data, settings.dataloader)
        size, options = dpo.batch_size_per_gpu, self._training_options
        return training_stream(dpo.data, settings.dataloader, settings, world, size, **options)

    def held_out(self, world: World) -> HeldOutRows[Pairs]:
        settings, size = self._settings, self._dpo.batch_size_per_gpu
        rows = ScoredRows.of(settings.evaluation, self._dpo.data, settings.dataloader)
        if settings.evaluation.data:
            _check_scores(rows.source, rows.loader)

        def read(stream: tokenstream.Stream, batch: tokenstream.Batch) -> Pairs:
            return self.reader.read(stream, batch, size)[0]

        return HeldOutRows(rows, size, world, read, objects=self.reader.columns)

    def check_holdout(self, state: Mapping[str, Any]) -> None:
        settings, options = self._settings, self._training_options
        check_same_holdout(state, settings, self._dpo.data, settings.dataloader, **options)

    def first_pairs(self, count: int) -> list[Pairs]:
        options = {"objects": self.reader.columns, "shuffle": False, "batch_size": 1}
        with open_stream(self._dpo.data, self._settings.dataloader, **options) as stream:
            return [self.reader.read(stream, row, 1)[0] for row in islice(stream, count)]


def _check_scores(source: Any, loader: LoaderSettings) -> None:
    """Check every row's scores before training: unlike the tensors, they are quick to read."""
    files = list(source) if isinstance(source, dict) else source
    with open_stream(
        files, loader, batch_size=_ROWS_A_SWEEP, objects=SCORES, shuffle=False
    ) as stream:
        if empty := stream.skipped["empty"]:
            log.warning(
                f"{tokenstream.redact(str(source))}: pairs whose {loader.caption_field} is empty "
                f"are left out, {empty:,} in all. To keep them, set dataloader.caption_field to a "
                "text column that every row has, such as data_source."
            )
        scanned("scores", stream, loader, _check_each_score)


def _check_each_score(stream: tokenstream.Stream) -> None:
    for batch in stream:
        for row_id, row in zip(batch.row_ids, rows_of(batch), strict=True):
            with blaming(stream, row_id):
                checked_scores(row)
