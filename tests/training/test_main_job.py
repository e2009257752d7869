"""`ursa_1.7b_video_1step` at toy size, from prompts to an MP4 and an export, as users start it."""

import json
import os
import signal
import subprocess
import sys
import time

import av
import pytest
import torch

from tests.training.support import PROMPTS, REAL_PROMPTS, arguments, metrics, student
from tests.training.test_target import pool
from trainer.runs.folder import saved_steps

# The first save of the student outlasts the 30 seconds that torchrun would wait.
SLOW_DISK = """
import os, pathlib, time
sign, fsync = pathlib.Path(__file__).with_name("saving"), os.fsync
def slowly(descriptor):
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    if "run/checkpoints/.step-000001" in path and path.endswith("rank-00001.safetensors"):
        sign.touch()
        time.sleep(40)
    fsync(descriptor)
os.fsync = slowly
"""


def main_job(teacher):
    prompts = REAL_PROMPTS / "vbench_*.txt" if REAL_PROMPTS.is_dir() else PROMPTS
    return {
        "config": "ursa_1.7b_video_1step",
        "distill.teacher_ckpt": teacher,
        "distill.prompt_source": prompts,
        "distill": "{num_frames: 5, height: 16, width: 16, max_prompt_length: 16}",
        "distill.target_samples": 4,
        "distill.target_steps": 2,
        "distill.pairing_steps": 1,
        "distill.teacher_steps": 3,
        "distill.pool_steps": 3,
        "training": "{max_train_steps: 4, mixed_precision: 'no', compile: false}",
        "lr_scheduler.params.warmup_steps": 0,
        "optimizer_student.params": "{lr: 1e-3, eps: 1e-3}",
        "optimizer_aux.params": "{lr: 1e-3, eps: 1e-3}",
        "evaluation": "{holdout: 2, every: 2}",
        "experiment": "{log_every: 1, save_every: 1}",
    }


def assert_finished(run, samples):
    assert (run / "finished").exists()
    assert {"versus-teacher-000004.gif", "step-000004.png"} <= {
        p.name for p in run.glob("samples/*")
    }
    assert json.loads((run / "eval.json").read_text())["held_out"]
    with av.open(samples / "0000.mp4") as video:
        assert [frame.width for frame in video.decode()] == [16] * 5
    made = json.loads((samples / "0000.json").read_text())
    assert (made["prompt"], made["num_inference_steps"]) == ("motion=9.0, a fox", 1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_on_two_ranks_through_a_slow_save_and_on_both_back_ends(tmp_path, video_teacher, command):
    two_ranks = [sys.executable, "-m", "trainer", "--gpus", "2"]
    stopped, whole, job = tmp_path / "run", tmp_path / "triton", main_job(video_teacher)
    typed = [*two_ranks, *arguments(stopped, {"training.loss_backend": "torch"}, job)]

    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    slow = {"env": os.environ | {"PYTHONPATH": path}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*typed, "distill.rehearse=true"], **slow) as launcher:
        while not (tmp_path / "saving").exists():
            assert launcher.poll() is None
            time.sleep(0.1)
        launcher.terminate()
        # It has the time of the slow save to itself.
        triton = arguments(whole, {"training.loss_backend": "triton"}, job)
        subprocess.run([*two_ranks, *triton], check=True, timeout=600)
        output = launcher.communicate(timeout=600)[0]
    assert "The rehearsal passed." in output
    assert "Stopped by SIGTERM" in output
    assert launcher.returncode == 128 + signal.SIGTERM
    assert list(saved_steps(stopped / "checkpoints")) == [line["step"] for line in metrics(stopped)]
    subprocess.run(typed, check=True, timeout=600)

    assert pool(stopped) == pool(whole)
    torch.testing.assert_close(student(stopped), student(whole), rtol=0, atol=2e-5)
    got, wanted = ([line["student_grad_norm"] for line in metrics(run)] for run in (whole, stopped))
    # The aux starts equal to the target, so the bridge's first gradient is next to nothing.
    assert got == pytest.approx(wanted, rel=1e-3, abs=1e-6)
    command("export", stopped, "--output", tmp_path / "export")
    command("sample", tmp_path / "export", "--prompt", "a fox", "--output", tmp_path)
    assert_finished(stopped, tmp_path)
