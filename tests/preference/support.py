"""Small runs on the golden checkpoint, with pairs that are written without the trainer's help."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.training.support import TEACHER
from trainer.models.ursa import URSA


def pair(number, caption="a fox"):
    """Winners use the lower half of the 64 codes, and losers the upper."""
    win, lose = np.random.default_rng(number).integers(32, size=(2, 12)) + np.array([[0], [32]])
    codes = {"codes_win": win.tolist(), "codes_lose": lose.tolist()}
    return {"caption": caption, "shape": [2, 2, 3], **codes}


PAIRS = [pair(number, ("a fox", "a boat")[number % 2]) for number in range(13)]


def small(folder, rows=PAIRS):
    """A large eps keeps Adam from magnifying rounding errors in near-zero gradients."""
    pq.write_table(pa.Table.from_pylist(rows), folder / "pairs.parquet")
    return {
        "config": "preference_demo",
        "preference.model": TEACHER,
        "preference.data": folder / "pairs.parquet",
        "preference.batch_size_per_gpu": 4,
        "preference.beta": 3.0,
        "preference.denoising_weight": 0.5,
        "preference.prompt_dropout": 0.3,
        "preference.lora_rank": 2,
        "evaluation.holdout": 5,
        "evaluation.every": 0,
        "training.max_train_steps": 3,
        "optimizer.params.lr": 0.01,
        "optimizer.params.eps": 0.001,
        "lr_scheduler.target": "constant",
        "lr_scheduler.params.warmup_steps": 0,
        "experiment.log_every": 1,
        "experiment.sample_every": 0,
        "experiment.tensorboard": False,
    }


def weights(folder):
    return URSA.from_pretrained(folder / "checkpoints/final").state_dict()
