"""`--gpus N`, the choice of a device, and the allocator's settings."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.training.support import arguments, metrics
from trainer.commands import launch
from trainer.compute.world import World
from trainer.engine.metrics import Meter
from trainer.engine.stop import warn_of_short_grace
from trainer.errors import UserError
from trainer.runs.folder import saved_steps

GPU = torch.device("cuda", 0)


@pytest.fixture
def started(monkeypatch):
    """The arguments and the number of ranks of each launch, none of which takes place."""
    launches = []

    def note(arguments, count):
        launches.append((arguments, count))
        sys.exit(0)

    monkeypatch.setattr("trainer.cli.start_ranks", note)
    return launches


@pytest.mark.parametrize(
    ("typed", "passed_on"),
    [
        ("--gpus 3 config=video_demo a.b=c", "config=video_demo a.b=c"),
        ("config=video_demo --gpus=3", "config=video_demo"),
        ("--gpus 3", ""),
        ("sample run --gpus 3 --prompt=--gpus --step 2", "sample run --prompt=--gpus --step 2"),
        ("--gpus 3 eval run", "eval run"),
        ("--gpus 3 data encode clips", "data encode clips"),
    ],
)
def test_gpus_may_stand_anywhere(typed, passed_on, started, command):
    command(*typed.split())
    assert started == [(passed_on.split(), 3)]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--gpus 2 export run", "only to these commands: train, sample, score, eval, data encode"),
        ("--gpus 2 data shapes", "applies only to"),
        ("--gpus config=video_demo", "takes a number of GPUs, such as 8, not 'config=video_demo'"),
        ("config=video_demo --gpus 0", "takes a number"),
        ("config=video_demo --gpus", "takes a number"),
    ],
)
def test_gpus_that_cannot_apply_are_refused(typed, message, started, command):
    assert message in command(*typed.split(), status=2)
    assert not started


def test_ranks_do_not_start_ranks(started, command, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "started 2 already" in command("--gpus", 2, "config=video_demo", status=2)


def test_a_plan_starts_no_ranks(started, command, tmp_path):
    assert "each of 5 GPUs" in command("--gpus", 5, "plan", *arguments(tmp_path))
    assert not started


def test_an_error_of_every_rank_is_printed_once_as_typed(tmp_path):
    typed = ["--gpus", "2", "config=video_demo", "$$5 ${local_rank}"]
    done = subprocess.run(
        [sys.executable, "-m", "trainer", *typed], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: '$$5 ${local_rank}' is neither")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_run_saves_although_its_output_is_gone(number, tmp_path):
    """As when Ctrl-C ends `tee` too, or the terminal closes."""
    typed = arguments(tmp_path, {"training.max_train_steps": 10**6})
    with subprocess.Popen([sys.executable, "-m", "trainer", *typed], stdout=subprocess.PIPE) as job:
        next(line for line in job.stdout if b" left " in line)
        job.stdout.close()
        job.send_signal(number)
    assert job.returncode == 0
    assert list(saved_steps(tmp_path / "checkpoints")) == [metrics(tmp_path)[-1]["step"]]


@pytest.mark.parametrize(
    ("handled", "can_wait", "nodes", "advice"),
    [
        ("SIGTERM,SIGINT", True, 1, None),
        ("SIGTERM,SIGINT", False, 1, "--gpus 4 ...` waits for the save"),
        ("SIGTERM,SIGINT", False, 2, "signal one of the ranks"),
        ("SIGQUIT", False, 1, None),
    ],
)
def test_a_launcher_that_cannot_wait_is_named(handled, can_wait, nodes, advice, monkeypatch, said):
    monkeypatch.setenv("TORCHELASTIC_SIGNALS_TO_HANDLE", handled)
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    if not can_wait:
        monkeypatch.delattr("torch.distributed.launcher.LaunchConfig.shutdown_timeout")
    warn_of_short_grace(World(size=4 * nodes, ranks_per_node=4, device=GPU))
    assert advice in said() if advice else not said()


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_chosen(own, monkeypatch, command):
    chosen = {own: "max_split_size_mb:64"} if own else {}
    monkeypatch.setattr(launch.os, "environ", dict(chosen))
    command("--help")
    found = {name: value for name, value in os.environ.items() if "ALLOC_CONF" in name}
    assert found == (chosen or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def test_the_allocators_settings_come_before_torch():
    script = "import sys, trainer.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_gpu_logs_its_allocator(monkeypatch):
    stats = {"allocated_bytes.all.peak": 2**31, "reserved_bytes.all.peak": 3 * 2**30}
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: stats | {"num_alloc_retries": 7})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    meter = Meter(World(device=GPU), torch.bfloat16)
    meter.start_step()
    reading = meter.read()
    names = ("peak_memory_gib", "reserved_memory_gib", "allocator_retries")
    assert [reading[name] for name in names] == [2, 3, 7]


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """A machine whose nvidia-smi lists two GPUs."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 535.104.05; echo 535.104.05\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return program


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("cuda", "counted", "cause"),
    [("13.2", 2, "CUDA 13.2, which needs NVIDIA driver 580 or later"), (None, 0, "without CUDA")],
)
def test_gpus_that_torch_cannot_use_are_refused(
    device, cuda, counted, cause, old_driver, monkeypatch, command, tmp_path
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
    output = command(*arguments(tmp_path / "run", {"training.device": device}), status=2)
    for fact in ("are 2 GPUs", cause, "has driver 535.104.05", "--torch-backend=auto"):
        assert fact in output
    assert not (tmp_path / "run").exists()


def test_the_cpu_stays_for_those_who_ask_or_have_no_gpu(old_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert World.from_environment("cpu").device.type == "cpu"
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert World.from_environment().device.type == "cpu"
    old_driver.write_text("#!/bin/sh\necho No devices were found; exit 6\n")
    assert World.from_environment().device.type == "cpu"


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(UserError, match=r"(?s)cannot run on GPU 0: .*no kernel.*torch-backend"):
        World.from_environment()
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(UserError, match="Give at most --gpus 1"):
        World.from_environment()
