"""The manual, the benchmarks and `make gpu-check` keep working. Nothing here judges a speed."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

KERNELS = Path(__file__).parents[2] / "kernels"


@pytest.mark.slow
def test_the_benchmark_runs_every_operation_beside_eager(tmp_path):
    options = ["--suites", "smoke", "--peers", "fusedloss", "matmuls", "eager", "--seconds", "0"]
    command = [sys.executable, KERNELS / "benchmarks" / "run.py", *options, "--output", tmp_path]
    subprocess.run(command, check=True)
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    *heads, jump = (list(case["peers"]) for case in cases)
    assert heads == [["fusedloss", "matmuls", "eager"]] * 6
    assert jump == ["fusedloss", "eager"]
    assert "| codebook loss" in (tmp_path / "table.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("script", "seconds", "expected"),
    [
        ("print('fine')", 60, "passed"),
        ("raise SystemExit(1)", 60, "failed"),
        (
            "import warnings; warnings.warn('fusedloss is using slower matmuls')",
            60,
            "failed",
        ),
        ("import time; time.sleep(60)", 0.2, "ran out of time"),
    ],
)
def test_gpu_check_reports_each_outcome(script, seconds, expected):
    gpu_check = runpy.run_path(KERNELS / "gpu_check.py")
    passed, section = gpu_check["run"](gpu_check["Step"]("Step", ["-c", script]), seconds)
    assert passed == (expected == "passed")
    assert section.startswith(f"## Step: {expected}")


def test_gpu_check_runs_files_that_exist(tmp_path):
    gpu_check = runpy.run_path(KERNELS / "gpu_check.py")
    for step in gpu_check["kernel_steps"](tmp_path) + gpu_check["training_steps"]():
        target = next(argument for argument in step.arguments if "/" in argument)
        assert (KERNELS.parent / target).exists()


def test_gpu_check_refuses_to_pass_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(KERNELS / "gpu_check.py")["main"]()
    assert "sees no GPU" in capsys.readouterr().err


def test_the_manuals_example_trains_the_head():
    manual = (KERNELS.parent / "docs" / "fusedloss.md").read_text(encoding="utf-8")
    names = {}
    exec(manual.split("```python")[1].split("```")[0], names)
    assert names["head"].weight.grad.any()
