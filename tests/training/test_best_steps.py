"""Every recipe that validates ranks its steps."""

import pytest

from tests.preference.support import small
from tests.training.support import metrics, run
from tests.training.test_pretrained import preferences, science_lm, speech
from trainer.runs.saved import Standing


def pairs(model):
    return small(model.parent)


@pytest.mark.parametrize(
    ("make", "changes", "other_basis"),
    [
        (pairs, {"evaluation.every": 2}, {"preference.beta": 1}),
        (preferences, {"evaluation.every": 2, "evaluation.holdout": 2}, {"dpo.beta": 1}),
        (speech, {"eval_steps": 2}, {"language_ratio": 0}),
        (science_lm, {"eval_interval": 2}, {"loss_weights.lm_loss": 0.5}),
    ],
    ids=["preference", "dpo", "tts", "science_lm"],
)
def test_the_lowest_loss_is_kept(make, changes, other_basis, tmp_path):
    base, folder = make(tmp_path / "model") | changes, tmp_path / "run"
    finished = run(folder, {"training.max_train_steps": 3}, base)
    loss = "eval/loss"
    scored = {line["step"]: line[loss] for line in metrics(folder) if line["step"] and loss in line}
    assert list(scored) == [2, 3]
    lowest = min((value, step) for step, value in scored.items())
    best = Standing.best_as_of(finished.checkpoint)
    assert (best.distance, best.step) == lowest
    assert (folder / f"checkpoints/step-{best.step:06d}").is_dir()

    longer = run(folder, {"training.max_train_steps": 4} | other_basis, base)
    assert Standing.best_as_of(longer.checkpoint).basis != best.basis
