"""The Triton back end as such: compiling it, checking it, doing without it, and huge offsets."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fusedloss import NoiseKey, _backends, _noise, _torch_rows
from fusedloss._rows import CrossEntropy, Divergence
from tests.losses.reference import DEVICE, randn, tensor

_triton_rows = pytest.importorskip("fusedloss._triton_rows")

TARGETS = [
    "sm_90",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "sm_100", "gfx942")),
]


def python(*arguments):
    """Run Python with the interpreter off."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_compiles_and_none_spills(target):
    run = python("-m", "tests.losses.compile_kernels", target)
    assert run.returncode == 0, run.stderr
    variants = [json.loads(line) for line in run.stdout.splitlines()]
    assert {variant["kernel"] for variant in variants} == {
        "divergence",
        "cross_entropy",
        "sample",
        "jump",
    }
    assert len(variants) == 2 * 10  # Aligned or not, for each kernel and pair of dtypes.
    if target.startswith("sm_"):
        assert all(variant["vector_loads"] for variant in variants if variant["unit"] == 16)
        assert [variant for variant in variants if variant["spilled_bytes"]] == []


def test_without_triton_or_its_interpreter():
    script = """
import sys, torch
sys.modules["triton"] = None
import fusedloss

inputs = torch.zeros(1, 4), torch.zeros(2, 4), torch.tensor([1])
print(f"{fusedloss.cross_entropy(*inputs):.4f}")
for _ in range(2):
    try:
        fusedloss.cross_entropy(*inputs, backend="triton")
    except RuntimeError as error:
        print(error)
    sys.modules.pop("triton")
"""
    run = python("-c", script)
    assert run.returncode == 0, run.stderr
    loss, not_installed, not_on_a_gpu = run.stdout.splitlines()
    assert loss == "0.6931"
    assert "needs the triton package" in not_installed
    assert "set TRITON_INTERPRET=1" in not_on_a_gpu


@pytest.fixture
def first_check():
    _backends.checked_triton.cache_clear()
    yield lambda dtype=torch.float32: _backends.checked_triton(DEVICE, dtype)
    _backends.checked_triton.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_first_check_passes_and_draws_no_random_numbers(first_check, dtype):
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert first_check(dtype) is _triton_rows
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["divergence", "cross_entropy", "sample"])
def test_a_wrong_kernel_is_replaced(first_check, monkeypatch, name):
    right = getattr(_torch_rows, name)
    monkeypatch.setattr(_triton_rows, name, lambda *arguments: right(*arguments) + 1)
    with pytest.warns(RuntimeWarning, match="using its slower torch back end"):
        assert first_check() is _torch_rows


def test_a_kernel_that_fails_to_compile_is_replaced_with_one_warning(first_check, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError("ptxas is missing")

    monkeypatch.setattr(_triton_rows, "_launch", fail)
    with pytest.warns(RuntimeWarning, match="ptxas is missing") as caught:
        assert first_check() is first_check() is _torch_rows
    assert len(caught) == 1


def test_row_offsets_past_2_to_the_31():
    """The stride fits 32 bits and the last row's offset does not. Most pages are never touched."""
    rows, vocabulary, stride = 3, 40, 2**30 + 64
    memory = torch.empty(2 * stride + 3 * vocabulary, device=DEVICE)
    logits, teacher, gradient = (
        memory.as_strided((rows, vocabulary), (stride, 1), part * vocabulary) for part in range(3)
    )
    logits.copy_(randn(rows, vocabulary))
    teacher.copy_(randn(rows, vocabulary))
    keys = _noise.hash_keys(NoiseKey(0), 1, rows, vocabulary, DEVICE)

    def run(operations, gradient):
        return [
            operations.divergence(logits, teacher, Divergence(1.0, 1.0, 0.0), gradient, 1.0),
            gradient.clone(),
            operations.cross_entropy(
                logits, tensor([0, 1, 2]), CrossEntropy(0, None), gradient, 1.0
            ),
            gradient.clone(),
            operations.sample(logits, 1.0, *keys),
        ]

    expected = run(_torch_rows, randn(rows, vocabulary))
    torch.testing.assert_close(run(_triton_rows, gradient), expected)
