"""What `denoise` needs to train a toy teacher: its data, and a model without weights."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor

from trainer.io.files import atomically, require_unused, write_json
from trainer.io.terminal import log
from trainer.io.weights import WEIGHTS_FILE, write_safetensors
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.grids import write_grids
from trainer.models.ursa.settings import SamplingRecord

_PAD, _UNKNOWN, _BEGIN = "<|endoftext|>", "<|unk|>", "<|vision_start|>"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToyModel:
    words: Sequence[str]
    # Fields of `TransformerConfig`, apart from those that the words and codes decide.
    sizes: Mapping[str, Any]
    # [codes, dimensions]. Noise swaps a code for one whose vector is near.
    codebook: Tensor
    shift: float
    # [codes, 3 · side²], from −1 to 1.
    squares: Tensor
    sampling: SamplingRecord

    def write(self, folder: Path) -> None:
        words, codes = (_PAD, _UNKNOWN, _BEGIN, *self.words), len(self.codebook)
        config = TransformerConfig(
            **self.sizes,
            lm_vocab_size=len(words),
            lm_head_size=codes,
            vocab_size=len(words) + codes,
            bov_token_id=words.index(_BEGIN),
        )
        write_json(folder / "transformer/config.json", dataclasses.asdict(config))

        path = {"alpha": 1.0, "c": 5.0, "shift": self.shift}
        write_json(folder / "scheduler/scheduler_config.json", path)
        torch.save({"path.emb": self.codebook}, folder / "scheduler/scheduler_model.pth")

        tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, _UNKNOWN))
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        write_json(folder / "tokenizer/tokenizer_config.json", {"pad_token": _PAD})
        tokenizer.save(str(folder / "tokenizer/tokenizer.json"))

        side = math.isqrt(self.squares.shape[1] // 3)
        decoder = {"_class_name": "Palette", "num_vq_embeddings": codes, "spatial_stride": side}
        write_json(folder / "vae/config.json", decoder)
        write_safetensors(folder / "vae" / WEIGHTS_FILE, {"colours.weight": self.squares})
        self.sampling.write(folder)


def write_task(
    output: Path, name: str, model: ToyModel, captions: Sequence[str], codes: Tensor
) -> None:
    require_unused(output)
    with atomically(output.resolve()) as temporary:
        model.write(temporary / "model")
        write_grids(temporary / f"{name}.parquet", captions, codes)
    log.info(f"Wrote {output / f'{name}.parquet'} and {output / 'model'}")
