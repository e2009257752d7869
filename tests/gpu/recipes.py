"""A small run of each recipe: a function that writes its inputs and gives its settings.

Imports wait until a recipe is asked for, since a GPU machine may lack its libraries.
"""

import torch

from tests.training.support import DATA, SMALL


def distill(folder):
    """At higher rates, one code that is drawn differently would soon change all the others."""
    return SMALL | {"optimizer_student.params.lr": 1e-4, "optimizer_aux.params.lr": 2e-4}


def distill_through_a_target(folder):
    """From a stored pool, since a GPU draws one in bf16."""
    target = {
        "reuse": DATA / "training/target-v1",
        "negative_prompt": "blurry",
        "motion_score": 9,
        "teacher_steps": 4,
        "target_samples": 8,
        "target_steps": 2,
        "target_lr": 1e-4,
        "target_kl_share": 0.75,
        "pairing_steps": 1,
        "pairing_lr": 1e-4,
        "student_steps": 2,
        "use_surrogate_grad": True,
    }
    return distill(folder) | {f"distill.{name}": value for name, value in target.items()}


def denoise(folder):
    from tests.training.test_denoise import settings

    return settings(folder)


def preference(folder):
    from tests.preference.support import small

    return small(folder) | {"evaluation.holdout": 0}


def dpo(folder):
    from tests.dpo.support import small
    from trainer.recipes.dpo.dummy import write_tiny_pipeline

    write_tiny_pipeline(folder)
    return small(folder) | {"experiment.log_every": 1}


def tts(folder):
    from tests.tts.support import SMALL

    return without(SMALL, "mixed_precision")


def text_diffusion(folder):
    from tests.text_diffusion.support import RECORDS, small, write_lines, write_uneven_model

    torch.manual_seed(0)
    write_uneven_model(folder / "model")
    base = small(folder / "model", write_lines(folder / "train.jsonl", RECORDS))
    return base | {"evaluation.holdout": 0}


def science_lm(folder):
    from tests.science_lm.support import SMALL, records, write_model, write_records

    write_model(folder / "model")
    data = write_records(folder / "train.jsonl", records(300))
    inputs = {"model_name_or_path": folder / "model", "train_files": data}
    return without(SMALL, "device", "use_amp") | inputs


def without(settings, *foreign_keys):
    """Another program's keys for what the tests set with ours."""
    return {key: value for key, value in settings.items() if key not in foreign_keys}


RECIPES = [
    distill,
    distill_through_a_target,
    denoise,
    preference,
    dpo,
    tts,
    text_diffusion,
    science_lm,
]
