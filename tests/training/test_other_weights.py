"""URSA weights that other programs saved, whole or apart from their model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import nn

from tests.training.support import TEACHER, assert_identical
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.prompts import has_motion_prefix
from trainer.models.ursa.settings import SamplingRecord

CPU = torch.device("cpu")
SAFETENSORS = "transformer/diffusion_pytorch_model.safetensors"
BIN = "transformer/diffusion_pytorch_model.bin"
ONE_STEP = SamplingRecord(
    num_inference_steps=1, num_frames=5, height=16, width=24, student_mode="baked"
)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TEACHER, tmp_path / "teacher")


@pytest.fixture
def tuned():
    return {name: weight.float() + 0.5 for name, weight in load_file(TEACHER / SAFETENSORS).items()}


@pytest.fixture
def saved(tmp_path, tuned):
    """As URSA's trainer saves a step."""
    folder = tmp_path / "ema_checkpoints/checkpoint-100"
    (folder / "transformer").mkdir(parents=True)
    shutil.copy(TEACHER / "transformer/config.json", folder / "transformer")
    torch.save(tuned, folder / BIN)
    return folder


def test_a_teacher_in_a_bin_file_is_the_same_teacher(copy, expected, tmp_path):
    weights = load_file(TEACHER / SAFETENSORS)
    torch.save(weights, copy / BIN)
    (copy / SAFETENSORS).unlink()
    logits = URSA.from_pretrained(copy).visual_logits(expected["prompt_ids"], expected["x0"])
    torch.testing.assert_close(logits, expected["visual_logits"], atol=1e-4, rtol=1e-4)
    teacher = URSACheckpoint(copy, CPU)
    assert teacher.fingerprint() == URSACheckpoint(TEACHER, CPU).fingerprint()
    teacher.copy_with(weights, tmp_path / "export")
    assert not (tmp_path / "export" / BIN).exists()
    assert_identical(load_file(tmp_path / "export" / SAFETENSORS), weights)


@pytest.mark.parametrize("part", ["", "transformer", BIN])
def test_a_saved_step_takes_the_rest_from_its_base_model(saved, tuned, tmp_path, part):
    model = URSACheckpoint(TEACHER, CPU, weights=saved / part)
    assert_identical(dict(model.load().state_dict()), tuned)
    assert model.fingerprint() != URSACheckpoint(TEACHER, CPU).fingerprint()
    model.copy_with({name: model.weights.read(name) for name in tuned}, tmp_path / "export")
    assert URSACheckpoint(tmp_path / "export", CPU).fingerprint() == model.fingerprint()


def test_a_saved_step_alone_is_explained(saved):
    with pytest.raises(UserError, match=r"no scheduler/.* name its base model"):
        URSACheckpoint(saved, CPU)


def test_weights_of_another_model_are_refused(saved):
    config = saved / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5.0}))
    with pytest.raises(UserError, match=r"config\.json: rope_theta is 5\.0"):
        URSACheckpoint(TEACHER, CPU, weights=saved)


def test_the_record_beside_the_weights_comes_before_the_models(copy, tuned, tmp_path):
    torch.save(tuned, student := tmp_path / "student.pt")
    assert URSACheckpoint(copy, CPU, weights=student).sampling_file is None
    SamplingRecord(num_inference_steps=7, num_frames=1, height=8, width=8).write(copy)
    assert URSACheckpoint(copy, CPU, weights=student).sampling.num_inference_steps == 7
    ONE_STEP.write(tmp_path)
    URSACheckpoint(copy, CPU, weights=student).copy_with(tuned, tmp_path / "export")
    assert URSACheckpoint(tmp_path / "export", CPU).sampling == ONE_STEP


def test_a_copy_with_other_weights_leaves_the_old_student_behind(copy, tuned, tmp_path):
    torch.save(load_file(copy / SAFETENSORS), copy / "student.pt")
    URSACheckpoint(copy, CPU).copy_with(tuned, tmp_path / "export")
    assert not (tmp_path / "export/student.pt").exists()


@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter, nn.Embedding.from_pretrained])
def test_the_codebook_in_each_of_its_forms(copy, wrap):
    file = "scheduler/scheduler_model.pth"
    torch.save({"path.emb": wrap(torch.load(TEACHER / file)["path.emb"])}, copy / file)
    vectors = URSACheckpoint(copy, CPU).path.vectors
    assert torch.equal(vectors, URSACheckpoint(TEACHER, CPU).path.vectors)
    assert not vectors.requires_grad


class Payload:
    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return open, (self.mark, "w")


@pytest.mark.parametrize("file", [BIN, "scheduler/scheduler_model.pth"])
def test_code_in_a_pickle_is_not_run(copy, tmp_path, file):
    embedding = nn.Embedding(2, 2)
    embedding.note = payload = Payload(mark := tmp_path / "ran")
    torch.save({"path.emb": payload if file == BIN else embedding}, copy / file)
    (copy / SAFETENSORS).unlink()
    with pytest.raises(UserError, match="never run"):
        URSACheckpoint(copy, CPU).load()
    assert not mark.exists()
    torch.load(copy / file, weights_only=False)
    assert mark.exists()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "student.pt: there is no such file"),
        (lambda path: path.write_text("version https://git-lfs"), "student.pt is damaged"),
        (lambda path: torch.save([torch.ones(1)], path), "holds a list"),
        (lambda path: torch.save({"model": {}}, path), "not a flat state dict: 'model' is a dict"),
        (lambda path: torch.save({"lm_head.weight": torch.ones(1)}, path), r"is \[1\] in the"),
    ],
)
def test_a_file_that_is_not_the_weights_is_explained(tmp_path, write, message):
    write(tmp_path / "student.pt")
    with pytest.raises(UserError, match=message):
        URSACheckpoint(TEACHER, CPU, weights=tmp_path / "student.pt").load()


def test_which_prompts_are_cut():
    tokenizer = URSACheckpoint(TEACHER, CPU).tokenizer
    reference = Tokenizer.from_file(str(TEACHER / "tokenizer/tokenizer.json"))
    prompts = ["red " * words for words in range(12)]
    for score, prefix in [(None, ""), (9, "motion=9.0, ")]:
        wanted = [len(reference.encode(prefix + prompt).ids) > 8 for prompt in prompts]
        assert tokenizer.are_cut(prompts, 8, score) == wanted
        assert set(wanted) == {True, False}


def test_which_prompts_have_a_motion_prefix():
    prompts = ["motion=9.0, a kite", "motion=5, a kite", "motion blur", "a kite, motion=9.0"]
    assert list(map(has_motion_prefix, prompts)) == [True, True, False, False]
