"""Changes that lie between the rows which a stored fingerprint reads."""

import shutil

import pytest
import torch

from tests.training.support import PROMPTS, TEACHER, load, run
from tests.training.test_pretrained import WITH_TOKENIZERS, preferences, spoil
from trainer.compute.world import World
from trainer.data.memo import remembered
from trainer.errors import UserError
from trainer.io.weights import StoredWeights
from trainer.models.pretrained import content_digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.family import URSAModel
from trainer.recipes.ursa.distill.student import evaluation_of
from trainer.runs.folder import RunFolder

CPU = torch.device("cpu")


@pytest.mark.parametrize("make", [*WITH_TOKENIZERS, preferences])
def test_every_recipe_notices_one_other_weight(make, tmp_path):
    base = make(model := tmp_path / "model")
    recipe, settings = load(tmp_path / "run", {"training.max_train_steps": 4}, base)
    before = recipe(settings, World()).inputs
    spoil(model / "transformer" if (model / "transformer").is_dir() else model, value=0.5)
    after = recipe(settings, World()).inputs
    assert any(before[key] != after[key] for key in before if key.endswith("'s network"))


def test_a_resume_is_refused_but_a_moved_model_is_not(tmp_path):
    run(tmp_path / "run", {"training.max_train_steps": 1})
    moved = {"distill.teacher_ckpt": shutil.copytree(TEACHER, tmp_path / "teacher")}
    run(tmp_path / "run", moved | {"training.max_train_steps": 2})
    spoil(tmp_path / "teacher/transformer", value=0.5)
    with pytest.raises(UserError, match="network now holds other weights"):
        run(tmp_path / "run", moved)


@pytest.mark.parametrize("part", ["transformer", "vae"])
def test_a_models_digest_covers_its_decoder_too(part, tmp_path):
    def digest_of(folder):
        return URSAModel(URSACheckpoint(folder, CPU)).content_digest()

    copy = shutil.copytree(TEACHER, tmp_path / "copy")
    assert digest_of(copy) == digest_of(TEACHER)
    spoil(copy / part, value=0.5)
    assert digest_of(copy) != digest_of(TEACHER)


def test_evaluation_does_not_take_a_look_alike_teachers_samples(tmp_path):
    scored = {"evaluation.data": PROMPTS, "evaluation.max_prompts": 1, "distill.teacher_steps": 2}
    settings = load(tmp_path, scored)[1]

    def basis_of(folder):
        teacher = URSACheckpoint(folder, CPU)
        evaluation = evaluation_of(settings, teacher, RunFolder(tmp_path), World())
        evaluation.draw_teacher()
        return evaluation.basis

    spoil(shutil.copytree(TEACHER, tmp_path / "other") / "transformer", value=0.5)
    assert basis_of(TEACHER) != basis_of(tmp_path / "other") != basis_of(TEACHER)
    assert len(list(tmp_path.glob("evaluations/*/reference.safetensors"))) == 2


def test_unchanged_files_are_read_once(tmp_path, monkeypatch):
    folder = shutil.copytree(TEACHER / "transformer", tmp_path / "copy")
    first = content_digest(StoredWeights(folder))
    monkeypatch.setattr(StoredWeights, "read", lambda *_, **__: pytest.fail("it was read again"))
    assert content_digest(StoredWeights(folder)) == first


def test_a_scan_needs_no_cache(tmp_path):
    (tmp_path / "file").touch()
    assert remembered("key", lambda: 7, str(tmp_path / "file/cache")) == 7
