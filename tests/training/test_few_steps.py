"""Students of two and four steps, once they are trained. test_update.py has their training."""

import json
import shutil

import pytest
import torch

from tests.training.ranks import Ranks
from tests.training.reference import C, draw
from tests.training.support import (
    DATA,
    PROMPTS,
    TEACHER,
    arguments,
    assert_identical,
    assert_same_training,
    run,
)
from trainer.compute.draws import Draws
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.settings import SamplingRecord
from trainer.models.ursa.transformer import _Backbone

FOUR = {"distill.student_steps": 4, "distill.student_mode": "baked"}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    run(folder, FOUR | {"evaluation.data": PROMPTS, "evaluation.teacher_steps": 2})
    return folder


def with_record(tmp_path, text):
    folder = shutil.copytree(TEACHER, tmp_path / "model")
    (folder / "sampling.json").write_text(text)
    return URSACheckpoint(folder, CPU)


def test_two_ranks_train_the_same_steps(tmp_path, four):
    Ranks(arguments(tmp_path, FOUR | {"distill.batch_size_per_gpu": 2}), 2).succeed()
    assert_same_training(tmp_path, four)


def test_the_sampler_predicts_and_corrupts_afresh_at_the_recorded_times(tmp_path):
    model = with_record(tmp_path, (DATA / "training/sampling-v2.json").read_text())
    network, draws, ids = (
        model.load(),
        Draws(5, 0, range(3)),
        model.tokenizer.encode(["fox"] * 3, 8),
    )
    noise = draws.integers("first codes", 64, 2, 2, 3)
    first = draw(network.visual_logits(ids, noise).double(), draws.key("prediction 0"))
    distance = torch.cdist(model.path.vectors, model.path.vectors).double().square()
    noisy = draw(-C * 0.4 / 0.6 * distance[first], draws.key("noise after step 0")).view_as(noise)
    wanted = draw(network.visual_logits(ids, noisy).double(), draws.key("prediction 1"))
    got = Sampler.of(model, network, model.sampling).sample(ids, draws)
    assert_identical(got.flatten(1), wanted)


def test_export_sample_and_eval_honour_the_steps(tmp_path, four, command, monkeypatch):
    command("export", four, "--output", tmp_path / "export")
    record = json.loads((tmp_path / "export/sampling.json").read_text())
    assert (record["format_version"], record["times"]) == (3, [0, 0.1, 0.25, 0.5])
    assert "student_4_steps" in json.loads((four / "eval.json").read_text())["frechet"]
    passes, forward = [], _Backbone.forward
    monkeypatch.setattr(_Backbone, "forward", lambda *a: passes.append(1) or forward(*a))
    for model in (four, tmp_path / "export"):
        sample = ["sample", model, "--prompt=fox", "--format=png", "--output", tmp_path]
        assert "warning" not in command(*sample)
        assert "trained for --steps 4, not 2" in command(*sample, "--steps=2")
    assert len(passes) == 2 * (4 + 2)


def test_a_one_step_student_has_the_first_releases_record_and_warns_too(
    tmp_path, baseline, command
):
    record = SamplingRecord.read(baseline / "checkpoints/final/sampling.json")
    assert record == SamplingRecord.read(DATA / "training/sampling-v1.json")
    output = command("sample", baseline, "--prompt=fox", "--steps=3", "--output", tmp_path)
    assert "trained for --steps 1, not 3" in output


@pytest.mark.parametrize("times", [[0.1, 0.4], [0, 0], [0, 0.2, 0.4], [0, 1]], ids=str)
def test_impossible_times_are_refused(times, tmp_path):
    record = json.loads((DATA / "training/sampling-v2.json").read_text()) | {"times": times}
    with pytest.raises(UserError, match=r"sampling\.json.*times"):
        _ = with_record(tmp_path, json.dumps(record)).sampling
