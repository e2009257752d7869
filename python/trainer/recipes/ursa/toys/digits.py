"""The demo's data, and the untrained model that its teacher started as.

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin
and C. Kaynak (UCI Machine Learning Repository): 1,797 images of 8 × 8 pixels in 17 grey levels.
"""

from pathlib import Path

import torch
from sklearn.datasets import load_digits

from trainer.models.ursa.settings import SamplingRecord
from trainer.recipes.ursa.toys.untrained import ToyModel, write_task

LEVELS = 17
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CAPTIONS = tuple(f"a handwritten {name}" for name in NAMES)


def load() -> tuple[torch.Tensor, torch.Tensor]:
    """Return grey levels [1797, 1, 8, 8], which are also the codes, and each image's digit."""
    digits = load_digits()
    return torch.tensor(digits.images[:, None]).long(), torch.tensor(digits.target)


def write_training_files(output: Path) -> None:
    codes, labels = load()
    write_task(output, "digits", _model(), [CAPTIONS[label] for label in labels], codes)


def _model() -> ToyModel:
    # On a half circle, so that codes of similar grey are near each other after normalising.
    angles = torch.linspace(0, torch.pi, LEVELS)
    return ToyModel(
        words=("a", "handwritten", *NAMES),
        sizes={
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 3,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "rope_theta": 100.0,
        },
        codebook=torch.stack([angles.cos(), angles.sin()], dim=1),
        shift=4.0,
        squares=torch.linspace(-1, 1, LEVELS)[:, None].repeat(1, 3),
        sampling=SamplingRecord(
            guidance_scale=1.5,
            num_inference_steps=25,
            num_frames=1,
            height=8,
            width=8,
            max_prompt_length=3,
        ),
    )
