"""These tests run on a GPU if there is one, and otherwise interpret the Triton kernels."""

import pytest
import torch

from fusedloss import _chunks, _heads, _torch_rows


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def set_chunk_rows(monkeypatch):
    """Makes chunks this many rows long, and sweeps as short as they go."""

    def set_rows(rows):
        monkeypatch.setattr(_chunks, "chunk_rows", lambda *_: rows)
        monkeypatch.setattr(_torch_rows, "_CPU_SWEEP_LOGITS_PER_THREAD", 1)

    return set_rows


@pytest.fixture
def gpu_precision(monkeypatch):
    """Gives the CPU a GPU's 16-bit operands and 16-bit logit gradients."""
    monkeypatch.setattr(_heads, "_NARROW_MATMUL_DEVICES", ("cuda", "cpu"))
