"""`plan`, against a measured run."""

import ctypes
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.training.ranks import Ranks
from tests.training.support import TEACHER, arguments, metrics
from trainer.commands.plan import Machines, print_plan
from trainer.config.load import request_from_arguments
from trainer.io.terminal import console
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.transformer import URSA
from trainer.recipes import load_recipe

EVERY_PASS = {
    "distill.kd_min_t": 0,
    "distill.teacher_cfg_trunc": 1,
    "distill.teacher_cfg_warmup_steps": 0,
}


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def figures(settings, gpus=8, memory=80, as_json=True):
        monkeypatch.setattr(console, "stderr", as_json)
        machines = Machines(gpus=gpus, memory_gib=memory)
        print_plan(*load_recipe(request_from_arguments(settings)), machines, as_json)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return figures


@pytest.fixture(scope="module")
def larger_teacher(tmp_path_factory):
    folder = shutil.copytree(TEACHER, tmp_path_factory.mktemp("larger") / "teacher")
    path = folder / "transformer/config.json"
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"lm_vocab_size": 30, "lm_head_size": 64, "vocab_size": 20_000, "bov_token_id": 26}
    path.write_text(json.dumps(sizes))
    shapes = URSA(TransformerConfig(**sizes)).state_dict()
    weights = {name: 0.02 * torch.randn(weight.shape).half() for name, weight in shapes.items()}
    save_file(weights, path.with_name("diffusion_pytorch_model.safetensors"))
    return folder


def return_freed_memory():
    """Or the peak would include whatever malloc happened to keep."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 16)


@pytest.mark.skipif(sys.platform != "linux", reason="tunes glibc's malloc")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_the_plan_is_within_a_fifth_of_a_measured_run(
    checkpointing, plan, larger_teacher, tmp_path
):
    tiny = EVERY_PASS | {"training.max_train_steps": 2, "training.device": "cpu"}
    tiny |= {"training.activation_checkpointing": checkpointing, "distill.batch_size_per_gpu": 2}
    large = tiny | {"distill.teacher_ckpt": larger_teacher, "distill.height": 32}
    large |= {"distill.width": 32}
    planned, measured = [], []
    for name, changes in (("tiny", tiny), ("large", large)):
        settings = arguments(tmp_path / name, changes)
        Ranks(settings, prepare=return_freed_memory).succeed()
        planned.append(plan(settings, gpus=1))
        measured.append(metrics(tmp_path / name)[-1])
    # The tiny run shows what Python and the libraries take.
    assert planned[1]["total_gib"] - planned[0]["total_gib"] == pytest.approx(
        measured[1]["peak_memory_gib"] - measured[0]["peak_memory_gib"], rel=0.2
    )
    assert planned[1]["forward_passes"] == measured[1]["backbone_passes"]
    saved = sum(file.stat().st_size for file in tmp_path.glob("large/checkpoints/step-*/*"))
    assert planned[1]["checkpoint_gb"] == pytest.approx(saved / 1e9, rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        "distill_dimo",
        "ursa_1.7b_video",
        "ursa_0.6b_video",
        "ursa_1.7b_image",
        "ursa_1.7b_video_4step",
    ],
)
def test_shipped_configs_fit_on_eight_gpus(name, plan):
    assert plan([f"config={name}"])["total_gib"] < 72


def test_the_advice_for_a_run_that_does_not_fit_can_be_followed(plan):
    settings = ["config=ursa_1.7b_video", "parallel.sharding=replicated"]
    settings += ["training.activation_checkpointing=false", "distill.batch_size_per_gpu=4"]
    planned = plan(settings, memory=40)
    changes = " ".join(planned["total_gib_with"]).split()
    assert not planned["fits"]
    assert plan(settings + changes, memory=40)["fits"]
    assert all(change in plan(settings, memory=40, as_json=False) for change in changes)
    assert "No setting makes it fit" in plan(settings, memory=1, as_json=False)
