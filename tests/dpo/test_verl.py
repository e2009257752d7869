"""verl-omni's command line."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
from unittest.mock import patch

import pytest

from tests.dpo.support import PAIRS, VERL_ARGUMENTS, command, lora
from tests.training.ranks import Ranks
from tests.training.support import ROOT, assert_identical, metrics
from trainer.config import schema
from trainer.errors import UserError
from trainer.recipes import load_recipe
from trainer.recipes.dpo import verl

ACTOR = "actor_rollout_ref.actor."
RUN = "checkpoints/verl-test/sd35-offline-dpo-e2e"


def translate(*more, given=VERL_ARGUMENTS, launched=None):
    with patch.object(verl, "_count_pairs", return_value=100):
        request = verl.VerlCommand([*given, *more], launched).request()
    return schema.flatten(load_recipe(request)[1])


def batches(step, update, pictures, ranks):
    return (
        f"data.train_batch_size={step}",
        f"{ACTOR}ppo_mini_batch_size={update}",
        f"{ACTOR}ppo_micro_batch_size_per_gpu={pictures}",
        f"trainer.n_gpus_per_node={ranks}",
    )


@pytest.fixture
def smoke_files(model, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "models/sd3-tiny")
    (tmp_path / "data").mkdir()
    shutil.copy(PAIRS, tmp_path / "data/smoke.parquet")
    monkeypatch.chdir(tmp_path)


def test_upstreams_arguments_however_the_shell_splits_them():
    settings, text = translate(), (ROOT / "configs/verl_offline_dpo.args").read_text()
    wanted = {
        "dpo.beta": 100,
        "dpo.guidance_scale": 4,
        "dpo.lora_rank": 8,
        "dpo.lora_alpha": 16,
        "optimizer.params.lr": 2e-4,
        "optimizer.params.weight_decay": 1e-4,
        "lr_scheduler.params.lr_min": 2e-4,
        "training.mixed_precision": "bf16",
        "training.max_train_steps": 1,
        "experiment.output_dir": RUN,
    }
    assert {key: settings[key] for key in wanted} == wanted
    assert "to_out.0" in settings["dpo.lora_targets"]
    assert translate(given=text.split()) == translate(given=text.splitlines()) == settings


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [((16, 4, 8, 1), (4, 1, 4)), ((16, 8, 4, 2), (2, 2, 2)), ((2, 2, 4, 2), (1, 1, 1))],
)
def test_the_three_batch_sizes(theirs, ours):
    settings = translate(*batches(*theirs))
    keys = (
        "dpo.updates_per_step",
        "training.gradient_accumulation_steps",
        "dpo.batch_size_per_gpu",
    )
    assert tuple(settings[key] for key in keys) == ours


@pytest.mark.parametrize(
    ("more", "key", "value"),
    [
        ([f"{ACTOR}optim.lr=1", f"+{ACTOR}optim.lr=0.5"], "optimizer.params.lr", 0.5),
        (["evaluation.every=7", "trainer.test_freq=5"], "evaluation.every", 7),
        (["experiment.output_dir=mine"], "experiment.output_dir", "mine"),
        (["~trainer.total_training_steps"], "training.max_train_steps", 30 * 50),
        (
            ["trainer.total_training_steps=999", "trainer.total_epochs=2"],
            "training.max_train_steps",
            100,
        ),
        (['trainer.logger=["console","wandb"]'], "experiment.wandb_project", "verl-test"),
        (["trainer.logger=[console,tensorboard]"], "experiment.tensorboard", True),
        (["trainer.test_freq=5", "trainer.log_val_generations=8"], "experiment.sample_every", 5),
        ([f"{ACTOR}fsdp_config.param_offload=True"], "parallel.cpu_offload", True),
        (["data.train_files=['a.parquet','b.parquet']"], "dpo.data", ["a.parquet", "b.parquet"]),
        (["trainer.resume_mode=auto"], "experiment.resume", True),
        ([f"{ACTOR}optim.clip_grad=3", f"{ACTOR}grad_clip=2"], "dpo.grad_clip", 2),
        (
            ["trainer.default_local_dir='runs/${trainer.project_name}'"],
            "experiment.output_dir",
            "runs/verl-test",
        ),
    ],
    ids=str,
)
def test_other_arguments(more, key, value):
    assert translate(*more)[key] == value


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["algorithm.sample_source=online"], "without online rollouts"),
        (["reward.reward_model.enable=True"], "only false"),
        (["--config-name", "diffusion_trainer"], "only offline_dpo_trainer"),
        (batches(2, 2, 3, 1), "must be even"),
        (batches(6, 4, 2, 1), "must divide data.train_batch_size"),
        (batches(3, 3, 2, 2), "pairs are never split"),
        (batches(3, 3, 4, 1), "must divide a rank's 6 pictures"),
        (batches(200, 2, 2, 1), "only 100 pairs"),
        ([f"{ACTOR}optim.lr=fast"], f"argument {ACTOR}optim.lr=fast"),
        ([f"{ACTOR}optim.weight_decy=1"], f"Did you mean {ACTOR}optim.weight_decay"),
        (["trainer.logger=[console,mlflow]"], "the loggers are"),
        (["trainer.nnodes=2"], "torchrun"),
        (["trainer.resume_mode=always"], "auto, disable or resume_path"),
        (["trainer.resume_mode=resume_path", "trainer.resume_from_path=a/step-1"], "step-N"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused(more, message):
    with pytest.raises(UserError, match=message):
        translate(*more)


def test_a_launcher_must_agree_on_the_ranks():
    assert translate("trainer.nnodes=2", launched=2)["dpo.batch_size_per_gpu"] == 1
    with pytest.raises(UserError, match="not the 2 ranks"):
        translate(launched=2)


def test_the_arguments_are_planned_with_or_without_their_data(smoke_files, tmp_path, capsys):
    line = ["plan", "--config-name", "offline_dpo_trainer", *VERL_ARGUMENTS, "--json"]
    line += [*batches(4, 4, 2, 2), "trainer.total_training_steps=6", "trainer.save_freq=2"]

    def backward_passes(*more):
        assert command(*line, *more) == 0
        plan = json.loads(capsys.readouterr().out)
        assert plan["disk_gb"] // plan["checkpoint_gb"] == 3  # And the final weights.
        return plan["backward_passes"]

    assert backward_passes() == 8  # Two pairs on each rank, under guidance.
    assert backward_passes("trainer.nnodes=2") == 4
    assert backward_passes("data.train_files=later.parquet") == 8
    assert command(*line, "--gpus=4") == 2
    assert "not the 4 ranks of --gpus" in capsys.readouterr().err
    assert not (tmp_path / RUN).exists()


def test_the_resume_modes(smoke_files, tmp_path, said):
    real = [
        "--config-name=offline_dpo_trainer",
        *VERL_ARGUMENTS,
        "reward.reward_model.enable=False",
    ]
    folder, two_steps = tmp_path / RUN, "trainer.total_training_steps=2"
    assert command(*real) == 0
    assert metrics(folder)[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert said().count("custom_chat_template") == said().count("have no effect") == 1

    assert command(*real, two_steps, "trainer.resume_mode=auto") == 0
    resumed = lora(folder)
    from_first = [
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={RUN}/checkpoints/step-000001",
    ]
    assert command(*real, two_steps, *from_first) == 0
    assert command(*real, two_steps) == 0
    assert said().count("Resuming from") == 2
    assert_identical(lora(folder), resumed)
    assert (folder / "set-aside-2/final").is_dir()


def test_wandb_without_a_login_logs_offline(smoke_files, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        output = Ranks([*VERL_ARGUMENTS, "trainer.logger=[console,wandb]"]).succeed()
    assert "wandb logs offline" in output
    assert list((tmp_path / RUN).glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.slow
def test_ranks_are_started(smoke_files, tmp_path):
    line = [
        sys.executable,
        "-m",
        "trainer",
        *VERL_ARGUMENTS,
        "trainer.n_gpus_per_node=2",
        "trainer.device=cpu",
    ]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "2 per step, on 2 × cpu" in done.stdout and done.stdout.count("have no effect") == 1
    assert any(weight.any() for name, weight in lora(tmp_path / RUN).items() if "lora_B" in name)


@pytest.mark.slow
def test_started_ranks_pass_on_a_refusal(tmp_path):
    line = [sys.executable, "-m", "trainer", *VERL_ARGUMENTS, "trainer.n_gpus_per_node=2"]
    done = subprocess.run([*line, "dpo.bet=1"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "Did you mean dpo.beta?" in done.stderr
    assert "Traceback" not in done.stderr
