"""What the operations ask of a GPU, checked mostly on tensors that have a device but no values."""

import pytest
import torch
from torch._library.custom_ops import CustomOpDef
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fusedloss
from fusedloss import _backends, _heads, _torch_rows
from tests.losses.reference import DEVICE
from tests.losses.test_every_operation import DIVERGENCES, case, each_tensor, trainable

never_waiting = pytest.mark.parametrize("name", [*DIVERGENCES, "guided_sample"])


@pytest.fixture
def real_operators(monkeypatch):
    """Runs each operator's own code on tensors without values, in place of its shape rule."""
    monkeypatch.setattr(CustomOpDef, "__call__", lambda self, *args: self._init_fn(*args))


@pytest.fixture
def fake_gpu(monkeypatch, real_operators):
    """Makes tensors on a GPU that need not exist."""
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a build of torch for GPUs")
    monkeypatch.setattr(_heads, "_can_widen", lambda device, dtype: True)
    with FakeTensorMode():
        yield lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype, device="cuda")


class Matmuls(TorchDispatchMode):
    """Records the result and operands of each."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is torch.ops.aten.addmm:
            self.calls.append(args[:3])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("vocabulary", [64_000, 50_257])
@pytest.mark.parametrize("autocast", [False, True])
def test_matmuls_read_aligned_bf16_and_write_fp32_a_chunk_at_a_time(fake_gpu, vocabulary, autocast):
    tokens, width = 8192, 2048
    hidden = fake_gpu(tokens, width).requires_grad_()
    weight = fake_gpu(vocabulary, width, dtype=torch.float32 if autocast else torch.bfloat16)
    weight.requires_grad_()
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", autocast)  # `torch.autocast` wants a real GPU.
    try:
        with Matmuls() as matmuls:
            fusedloss.guided_kl(hidden, weight, hidden, weight, backend="torch")
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", torch.float16)
    work = sum(out.numel() * left.shape[1] for out, left, _ in matmuls.calls)
    assert work == 4 * tokens * vocabulary * width
    for out, left, right in matmuls.calls:
        assert (out.dtype, left.dtype, right.dtype) == (torch.float32, *[torch.bfloat16] * 2)
        assert all(max(matrix.stride()) % 8 == 0 for matrix in (out, left, right))
        assert out.nbytes < 2**29
    # Two heads' logits in fp32, and a gradient in bf16.
    held = max(out.numel() for out, *_ in matmuls.calls if out.shape[1] == vocabulary) * (4 + 4 + 2)
    assert fusedloss.logits_bytes(tokens, vocabulary, width, heads=2, dtype=torch.bfloat16) == held


def test_auto_takes_the_checked_kernels_on_a_gpu_except_for_float64(fake_gpu, monkeypatch):
    monkeypatch.setattr(_backends, "checked_triton", lambda device, dtype: (device.type, dtype))
    assert _backends.select("auto", fake_gpu(2, 2)) == ("cuda", torch.bfloat16)
    assert _backends.select("auto", fake_gpu(2, 2, dtype=torch.float64)) is _torch_rows
    assert _backends.select("auto", torch.empty(2, 2)) is _torch_rows
    assert _backends.select("torch", fake_gpu(2, 2)) is _torch_rows


def test_a_device_that_cannot_multiply_bf16_into_fp32_is_reported(monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("needs compute capability 8.0")

    monkeypatch.setattr(torch, "addmm", refuse)
    with pytest.warns(RuntimeWarning, match="slower fp32 matmuls.*compute capability"):
        assert not _heads._can_widen.__wrapped__(DEVICE, torch.bfloat16)


@never_waiting
def test_no_value_is_read_on_the_host(real_operators, name):
    operation, inputs = case(name, vocabulary=1025)
    inputs = each_tensor(inputs, lambda _, value: value.to("meta"))
    trainable(inputs)
    result = operation(**inputs)
    if name != "guided_sample":
        result.backward()
    assert result.is_meta


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@never_waiting
def test_the_gpu_is_never_waited_for(backend, name):
    operation, inputs = case(name, torch.bfloat16, vocabulary=1025)
    trainable(inputs)
    first = operation(**inputs, backend=backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = operation(**inputs, backend=backend)
        if name != "guided_sample":
            second.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
