"""The demo's data, and the untrained model that its teacher started as.

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin
and C. Kaynak (UCI Machine Learning Repository): 1,797 images of 8 × 8 pixels in 17 grey levels.
"""

import dataclasses
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from trainer.files import atomically, require_unused, write_json
from trainer.models.ursa.checkpoint import SamplingRecord
from trainer.models.ursa.config import TransformerConfig
from trainer.models.weights import WEIGHTS_FILE, write_safetensors
from trainer.terminal import log

LEVELS = 17
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CAPTIONS = tuple(f"a handwritten {name}" for name in NAMES)
_PAD, _UNKNOWN, _BEGIN = "<|endoftext|>", "<|unk|>", "<|vision_start|>"
_WORDS = (_PAD, _UNKNOWN, _BEGIN, "a", "handwritten", *NAMES)


def load() -> tuple[torch.Tensor, torch.Tensor]:
    """Grey levels [1797, 1, 8, 8], which are also the codes, and each image's digit."""
    digits = load_digits()
    return torch.tensor(digits.images[:, None]).long(), torch.tensor(digits.target)


def write_training_files(output: Path) -> None:
    require_unused(output)
    codes, labels = load()
    table = {
        "caption": [CAPTIONS[label] for label in labels],
        "codes": codes.flatten(1).tolist(),
        "shape": [list(codes.shape[1:])] * len(codes),
    }
    with atomically(output.resolve()) as draft:
        _write_untrained_model(draft / "model")
        pq.write_table(pa.table(table), draft / "digits.parquet")
    log.info(f"Wrote {output / 'digits.parquet'} and {output / 'model'}")


def _write_untrained_model(folder: Path) -> None:
    config = TransformerConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=1,
        num_key_value_heads=1,
        rope_theta=100.0,
        lm_vocab_size=len(_WORDS),
        lm_head_size=LEVELS,
        vocab_size=len(_WORDS) + LEVELS,
        bov_token_id=_WORDS.index(_BEGIN),
    )
    write_json(folder / "transformer/config.json", dataclasses.asdict(config))

    # On a half circle, so that codes of similar grey are near each other after normalising.
    angles = torch.linspace(0, torch.pi, LEVELS)
    write_json(folder / "scheduler/scheduler_config.json", {"alpha": 1.0, "c": 5.0, "shift": 4.0})
    codebook = torch.stack([angles.cos(), angles.sin()], dim=1)
    torch.save({"path.emb": codebook}, folder / "scheduler/scheduler_model.pth")

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(_WORDS)}, _UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    write_json(folder / "tokenizer/tokenizer_config.json", {"pad_token": _PAD})
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))

    write_json(folder / "vae/config.json", {"_class_name": "Palette", "num_vq_embeddings": LEVELS})
    greys = torch.linspace(-1, 1, LEVELS)[:, None].repeat(1, 3)
    write_safetensors(folder / "vae" / WEIGHTS_FILE, {"colours.weight": greys})

    SamplingRecord(
        guidance_scale=1.5,
        num_inference_steps=25,
        num_frames=1,
        height=8,
        width=8,
        max_prompt_length=3,
    ).write(folder)
