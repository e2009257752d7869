"""The manual and the benchmarks keep working. Nothing here judges a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[2] / "kernels"


@pytest.mark.slow
def test_the_benchmark_runs_every_operation_beside_eager(tmp_path):
    options = ["--suites", "smoke", "--peers", "fusedloss", "matmuls", "eager", "--seconds", "0"]
    command = [sys.executable, KERNELS / "benchmarks" / "run.py", *options, "--output", tmp_path]
    subprocess.run(command, check=True)
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    *heads, jump, from_logits = (list(case["peers"]) for case in cases)
    assert heads == [["fusedloss", "matmuls", "eager"]] * 7
    assert jump == from_logits == ["fusedloss", "eager"]
    assert "| codebook loss" in (tmp_path / "table.md").read_text(encoding="utf-8")


def test_the_manuals_example_trains_the_head():
    manual = (KERNELS.parent / "docs" / "fusedloss.md").read_text(encoding="utf-8")
    names = {}
    exec(manual.split("```python")[1].split("```")[0], names)
    assert names["head"].weight.grad.any()
