"""A checkpoint folder in URSA's layout, checked whole before any network is loaded."""

import copy
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from trainer.compute.recomputation import compile_block
from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.io.locations import locate_model
from trainer.io.terminal import log
from trainer.io.weights import (
    INDEX_FILE,
    PICKLE_SUFFIXES,
    WEIGHTS_FILE,
    StoredWeights,
    materialize,
    write_safetensors,
)
from trainer.models.config_file import read_config
from trainer.models.pretrained import PretrainedFolder, config_in
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.prompts import PromptTokenizer
from trainer.models.ursa.settings import SAMPLING_FILE, SamplingRecord
from trainer.models.ursa.transformer import URSA

CODEBOOK_FILE = "scheduler/scheduler_model.pth"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")
_ONLY_WEIGHTS = (
    " If it holds only a transformer, name its base model instead, and give this folder as the "
    "weights to use in place of that model's."
)
_FILES_THAT_SHAPE_TRAINING = (
    "transformer/config.json",
    "scheduler/scheduler_config.json",
    CODEBOOK_FILE,
)


def usual_steps(is_video: bool) -> int:
    return 50 if is_video else 25


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder is URSA's. Other pipelines name their transformer's class."""
    config = config_in(folder / "transformer")
    return bool(config) and "URSA" in str(config.get("_class_name", "URSA"))


@dataclasses.dataclass(frozen=True)
class _OtherWeights:
    """A transformer's weights that lie outside their model's folder."""

    folder: Path
    file_name: str | None = None

    @classmethod
    def locate(cls, name: str | Path) -> "_OtherWeights":
        path = Path(name).expanduser().absolute()
        if path.is_file():
            return cls(path.parent, path.name)
        if path.suffix in (*PICKLE_SUFFIXES, ".safetensors") and not path.exists():
            raise UserError(f"{name}: there is no such file.", path=name)
        folder = locate_model(name, only=["transformer/*", SAMPLING_FILE]).absolute()
        return cls(folder / "transformer" if (folder / "transformer").is_dir() else folder)

    @property
    def _is_component(self) -> bool:
        return self.folder.name == "transformer"

    @property
    def sampling_file(self) -> Path:
        return (self.folder.parent if self._is_component else self.folder) / SAMPLING_FILE

    def check_config(self, wanted: TransformerConfig, model: str | Path) -> None:
        """Refuse weights from another config. Shapes alone would not show another rope_theta."""
        if self._is_component and (path := self.folder / "config.json").exists():
            for key, value in dataclasses.asdict(read_config(TransformerConfig, path)).items():
                if value != getattr(wanted, key):
                    raise UserError(
                        f"{path}: {key} is {value}, but {getattr(wanted, key)} in {model}. "
                        "Name the model that these weights were trained from."
                    )


class URSACheckpoint(PretrainedFolder):
    """A model's folder, perhaps with other `weights`: a file, or a folder of URSA's trainer."""

    # All of it at once, since an export copies every file.
    small_files = weight_files = ()
    weights_path = Path("transformer", WEIGHTS_FILE)

    def __init__(
        self,
        name: str | Path,
        device: torch.device,
        *,
        weights: str | Path | None = None,
        from_scratch: bool = False,
        split_special_tokens: bool = True,
    ) -> None:
        super().__init__(name)
        self.device, self._from_scratch, self.other_weights = device, from_scratch, weights
        for part in ("transformer", "scheduler", "tokenizer", "vae"):
            if not (self.folder / part).is_dir():
                advice = "" if part == "transformer" else _ONLY_WEIGHTS
                raise UserError(
                    f"{self.folder} is not an URSA checkpoint: it has no {part}/.{advice}"
                )
        self.config = read_config(TransformerConfig, self.config_path)
        self._other = _OtherWeights.locate(weights) if weights else None
        if self._other:
            self._other.check_config(self.config, name)
        self.decoder = DecoderFolder(self.folder / "vae")
        self.tokenizer = PromptTokenizer(
            self.folder / "tokenizer", self.config.lm_vocab_size, split_special_tokens
        )
        self.path = MetricPath.load(self.folder / "scheduler", device)
        if len(self.path.vectors) != self.config.lm_head_size:
            raise UserError(
                f"{self.folder}: the scheduler's codebook has {len(self.path.vectors)} codes, "
                f"but the transformer's lm_head_size is {self.config.lm_head_size}."
            )

    def on(self, device: torch.device) -> Self:
        """Return this checkpoint with another device to load onto."""
        moved = copy.copy(self)
        moved.device, moved.path = device, MetricPath.load(self.folder / "scheduler", device)
        return moved

    @cached_property
    def weights(self) -> StoredWeights:
        if other := self._other:
            weights = StoredWeights(other.folder, other.file_name)
        else:
            weights = StoredWeights(self.config_path.parent)
        weights.check(URSA(self.config))
        return weights

    def fingerprint(self) -> str:
        digest = hashlib.sha256(b"" if self._from_scratch else self.weights.fingerprint().encode())
        for name in _FILES_THAT_SHAPE_TRAINING:
            digest.update((self.folder / name).read_bytes())
        return digest.hexdigest()

    @cached_property
    def sampling_file(self) -> Path | None:
        """The `sampling.json` beside the other weights, or else the folder's, or None."""
        beside = [self._other.sampling_file] if self._other else []
        return next(filter(Path.exists, [*beside, self.folder / SAMPLING_FILE]), None)

    @property
    def has_bare_weights(self) -> bool:
        """Whether the weights are a file with no record beside it, and so may be any student.

        URSA's trainer saves folders, whose weights are sampled as their base model is.
        """
        other = self._other
        return bool(other and other.file_name and not other.sampling_file.exists())

    @cached_property
    def sampling(self) -> SamplingRecord:
        """What `sampling_file` records, or else URSA's defaults for this kind of model."""
        if path := self.sampling_file:
            return SamplingRecord.read(path)
        frames, height, width = self.decoder.native_size
        steps = usual_steps(is_video=frames > 1)
        return SamplingRecord(
            num_inference_steps=steps, num_frames=frames, height=height, width=width
        )

    def load(
        self, read: Callable[[str], torch.Tensor] | None = None, *, compiled: bool = False
    ) -> URSA:
        """Load the whole network for inference, with the stored weights or with others."""
        half = self.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        dtype = torch.bfloat16 if half else torch.float32
        network = materialize(URSA(self.config), read or self.weights.read, self.device, dtype)
        for block in network.blocks() if compiled else ():
            block.forward = compile_block(block.forward)
        return network

    def sampling_like(
        self, grid: tuple[int, int, int], prompt_length: int, motion_score: float | None
    ) -> SamplingRecord:
        """Return how to sample this model once it is tuned on grids like `grid`."""
        usual, (frames, height, width) = self.sampling, self.decoder.config.size(grid)
        if frames == 1 < usual.num_frames:
            log.info("The data has only pictures, so the result is sampled as an image model.")
        return dataclasses.replace(
            usual,
            num_frames=frames,
            height=height,
            width=width,
            max_prompt_length=prompt_length,
            motion_score=usual.motion_score if motion_score is None else motion_score,
        )

    def copy_with(self, weights: dict[str, torch.Tensor], destination: Path) -> None:
        """Write every file of this folder, but with other transformer weights, sharded alike."""
        component = self.config_path.parent
        for source in self._files():
            is_replaced = source.parent == component and source.name.endswith(_WEIGHT_SUFFIXES)
            # An export has its weights a second time, and those would be stale.
            if not is_replaced and source != self.folder / "student.pt":
                target = destination / source.relative_to(self.folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
        if self.sampling_file:
            shutil.copyfile(self.sampling_file, destination / SAMPLING_FILE)
        is_sharded = not self._other and (component / INDEX_FILE).exists()
        stored = self.weights.files if is_sharded else {}
        file_of = {name: stored[name].name if stored else WEIGHTS_FILE for name in weights}
        for file in set(file_of.values()):
            shard = {name: weight for name, weight in weights.items() if file_of[name] == file}
            write_safetensors(destination / "transformer" / file, shard)
        if WEIGHTS_FILE not in file_of.values():
            size = sum(weight.nbytes for weight in weights.values())
            index = {"metadata": {"total_size": size}, "weight_map": file_of}
            write_json(destination / "transformer" / INDEX_FILE, index)

    def _files(self) -> list[Path]:
        """List the model's files, without hidden folders or any runs and exports inside it."""
        files = []
        for parent, folders, names in os.walk(self.folder, followlinks=True):
            folders[:] = [
                name
                for name in folders
                if not name.startswith(".")
                and not any(Path(parent, name, sign).exists() for sign in (".lock", "transformer"))
            ]
            files += [Path(parent, name) for name in names]
        return files
