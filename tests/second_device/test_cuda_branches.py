"""Code that runs only for CUDA, on fake tensors: they have a device, a type and a shape.

Where PyTorch would ask the driver, a stand-in answers. For the losses, see also
tests/losses/test_gpu_paths.py.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends
from torch.utils._python_dispatch import TorchDispatchMode

import fusedloss
from tests.gpu import recipes
from tests.losses.test_gpu_paths import fake_gpu, real_operators  # noqa: F401
from tests.training.support import TEACHER, load
from tests.tts.test_model import backbone
from trainer.compute import attention, placement
from trainer.compute.recomputation import Recomputation
from trainer.compute.tensors import send
from trainer.compute.world import World
from trainer.models import document_attention
from trainer.models.causal_lm.origin import Origin
from trainer.models.sd3.folder import PromptEncoder, SD3Folder
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.transformer import _attend, _Norm, rotation_table
from trainer.recipes.dpo.dummy import write_tiny_pipeline
from trainer.recipes.science_lm.data import ScienceData
from trainer.recipes.ursa.preference.recipe import Preferring

# ruff: noqa: F811
aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BF16, FP32 = torch.bfloat16, torch.float32
CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.overloadpacket, args, kwargs or {}))
        return operator(*args, **kwargs or {})

    @property
    def counts(self):
        return Counter(operator for operator, *_ in self.calls)


def teacher_on(device):
    checkpoint = URSACheckpoint(TEACHER, CPU)  # Opening it puts real values on the device.
    checkpoint.device = device
    return checkpoint


@pytest.fixture
def card(monkeypatch):
    """An H100, unless a test changes it."""
    properties = SimpleNamespace(major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
    return properties


@pytest.fixture
def attention_calls():
    """The back ends in force, the key heads and `enable_gqa`, at each call on a GPU."""
    calls = []

    def attend(query, key, value, *_, enable_gqa=False, **__):
        calls.append((_cur_sdpa_kernel_backends(with_priority=True), key.shape[1], enable_gqa))
        return torch.empty_like(query)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", attend, "AutogradCUDA")
        yield calls


@pytest.fixture
def graphs(monkeypatch):
    """What `torch.compile` has traced. It now fails at a graph break, and generates no code."""
    traced, compile_with = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        # Autograd needs a driver to differentiate for a GPU.
        on_gpu = any(tensor.device == GPU for tensor in inputs)
        return graph if on_gpu else torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda f: compile_with(f, backend=backend, fullgraph=True)
    )
    torch.compiler.reset()
    yield traced
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("generation", "dtype", "length", "chosen", "wanted"),
    [
        (9, BF16, 33_601, [], ([CUDNN, FLASH, EFFICIENT], 8, True)),
        (9, BF16, 33_600, [], ([FLASH, EFFICIENT], 8, True)),
        (9, FP32, 33_601, [], ([CUDNN, FLASH, EFFICIENT], 16, False)),
        (7, torch.float16, 33_601, [], ([CUDNN, FLASH, EFFICIENT], 16, False)),
        (9, BF16, 33_601, [EFFICIENT, FLASH], ([EFFICIENT, FLASH], 16, False)),
    ],
)
def test_ursa_repeats_its_keys_only_for_the_kernel_that_needs_it(
    generation, dtype, length, chosen, wanted, card, fake_gpu, attention_calls, monkeypatch
):
    card.major = generation
    monkeypatch.setattr(attention, "_chosen", chosen)
    query, key = (fake_gpu(1, heads, length, 128, dtype=dtype) for heads in (16, 8))
    _attend(query, key, key)
    assert attention_calls == [wanted]


@pytest.mark.parametrize(
    "recomputation", [Recomputation(0, keeps_attention=True), Recomputation(None)]
)
def test_a_real_block_compiles_as_one_graph(recomputation, card, fake_gpu, attention_calls, graphs):
    block = URSA(TransformerConfig()).blocks()[0]
    weights = {name: fake_gpu(*weight.shape) for name, weight in block.named_parameters()}
    block.load_state_dict(weights, assign=True)
    forward = recomputation.wrap(block.forward, 0, 1, compiled=True)
    before = _cur_sdpa_kernel_backends(with_priority=True)
    for _ in range(2):
        states = fake_gpu(1, 33_601, 2048).requires_grad_()
        output = forward(states, rotation_table(320, (13, 40, 64), 1e6, GPU), None)
    assert len(graphs) == 1
    assert (output.shape, output.dtype, output.device) == (states.shape, BF16, GPU)
    assert attention_calls[-1] == ([CUDNN, FLASH, EFFICIENT], 8, True)
    assert _cur_sdpa_kernel_backends(with_priority=True) == before


@pytest.mark.parametrize(("keeps_attention", "passes"), [(True, 1), (False, 2)])
def test_that_graphs_backward_pass_is_right_and_keeps_attention(
    keeps_attention, passes, card, graphs, monkeypatch
):
    """On real values, which tell the compiler that they are on a GPU."""
    network = URSA.from_pretrained(TEACHER)
    block, rotation = network.blocks()[0], rotation_table(3, (1, 2, 3), 1e6, CPU)
    states = torch.randn(2, 10, network.config.hidden_size, requires_grad=True)

    def gradients(forward):
        loss = forward(states, rotation, None).square().mean()
        return torch.autograd.grad(loss, [states, *block.parameters()])

    wanted = gradients(block.forward)
    monkeypatch.setattr(TensorVariable, "method_attr_is_cuda", lambda *_: ConstantVariable(True))
    forward = Recomputation(0, keeps_attention).wrap(block.forward, 0, 1, compiled=True)
    torch.testing.assert_close(gradients(forward), wanted)
    with torch.profiler.profile() as profile:
        gradients(forward)
    names = [event.name for event in profile.events()]
    assert names.count("aten::_scaled_dot_product_flash_attention_for_cpu") == passes
    (graph,) = graphs
    assert "_sdpa_kernel" in graph.print_readable(print_output=False)


def test_cudas_autocast_does_not_widen_a_norms_input(fake_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    with torch.device("meta"):
        norm = _Norm(64)
    norm.weight = torch.nn.Parameter(fake_gpu(64, dtype=FP32))
    with torch.autocast("cuda", BF16), Operators() as operators:
        norm(fake_gpu(8, 64))
    assert [a[0].dtype for op, a, _ in operators.calls if op is aten._fused_rms_norm] == [BF16]


def test_other_models_get_flash_attention_first_and_never_cudnn():
    with attention.preferring(None, GPU, BF16):
        assert _cur_sdpa_kernel_backends(with_priority=True) == [FLASH, EFFICIENT, MATH]


@pytest.mark.parametrize(
    ("largest_block", "kernel"),
    [(128, "flex_attention"), (32, "flex_in_small_blocks"), (0, "sdpa")],
)
def test_packs_take_the_first_flex_kernel_that_runs(
    largest_block, kernel, fake_gpu, monkeypatch, caplog
):
    differentiated = []

    def compiled(query, key, value, *, block_mask, kernel_options, **_):
        assert block_mask.kv_indices.device == query.device == GPU
        if (kernel_options or {}).get("BLOCK_M", 128) > largest_block:
            raise RuntimeError("out of shared memory\nand much more")
        return query

    monkeypatch.setattr(document_attention, "_compiled_flex", lambda: compiled)
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: differentiated.append(loss))
    assert document_attention.fastest_kernel.__wrapped__(GPU, BF16, 128) == kernel
    assert len(differentiated) == (kernel != "sdpa")
    assert ("flex attention (out of shared memory)" in caplog.text) == (kernel == "sdpa")


def test_a_tensor_is_sent_from_pinned_memory_without_waiting(fake_gpu, monkeypatch):
    pinned = torch.empty(3)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pinned)
    with Operators() as operators:
        sent = send(torch.empty(3), GPU)
        assert send(sent, GPU) is sent
    ((source, options),) = [(a[0], k) for op, a, k in operators.calls if op is aten._to_copy]
    assert source is pinned and options["non_blocking"] and sent.device == GPU


def test_labels_that_are_all_given_are_checked_on_the_gpu(fake_gpu):
    """Reading a fake tensor's values would raise."""
    inputs = fake_gpu(256, 64), fake_gpu(1000, 64), fake_gpu(256, dtype=torch.long)
    with Operators() as operators:
        loss = fusedloss.cross_entropy(*inputs, ignore_index=None, backend="torch")
    assert operators.counts[aten._assert_async] == 1 and loss.device == GPU


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, BF16), (False, FP32)])
def test_ursa_samples_in_bf16_where_the_gpu_has_it(has_bf16, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated=True: has_bf16 or emulated)
    checkpoint = teacher_on(GPU)
    shapes = {name: weight.shape for name, weight in URSA(checkpoint.config).named_parameters()}
    with FakeTensorMode():
        network = checkpoint.load(lambda name: torch.empty(shapes[name]))
    assert {(weight.device, weight.dtype) for weight in network.parameters()} == {(GPU, dtype)}


def test_sd3s_text_encoders_go_to_a_gpu_in_bf16(tmp_path, monkeypatch):
    write_tiny_pipeline(tmp_path)
    moves = []
    monkeypatch.setattr(
        "transformers.PreTrainedModel.to", lambda m, place: moves.append((place, m.dtype)) or m
    )
    PromptEncoder(SD3Folder(str(tmp_path)), GPU, 8)
    assert moves == [(GPU, BF16)] * 3


def test_a_backbone_with_layer_norms_keeps_an_fp32_stream_on_a_gpu(tmp_path):
    model = backbone(tmp_path, "gpt2")[1].model
    with FakeTensorMode():
        types = [model._stream_type(torch.empty(1, dtype=BF16, device=d)) for d in (CPU, GPU)]
    assert types == [BF16, FP32]


@pytest.mark.parametrize(("device", "is_frozen"), [(GPU, True), (CPU, False)])
def test_the_preference_references_head_is_narrowed_only_on_a_gpu(device, is_frozen, tmp_path):
    settings = load("unused", {"preference.lora_rank": 0}, recipes.preference(tmp_path))[1]
    networks = Preferring(settings, teacher_on(device)).place(lambda network, _: network)
    assert networks.reference.lm_head.weight.requires_grad != is_frozen


@pytest.mark.parametrize(("device", "pins"), [(GPU, True), (CPU, False)])
def test_offloaded_weights_are_pinned_for_a_gpu(device, pins, monkeypatch):
    settings, policies = load("unused", {"parallel.cpu_offload": True})[1], []
    monkeypatch.setattr(placement, "init_device_mesh", lambda *_, **__: "mesh")
    monkeypatch.setattr(
        placement, "fully_shard", lambda _, **k: policies.append(k["offload_policy"])
    )
    placement.Placement(World(device=device), settings.parallel, settings.training)._shard(None)
    assert [policy.pin_memory for policy in policies] == [pins]


def test_science_batches_are_pinned_for_the_ranks_own_gpu(tmp_path, monkeypatch):
    settings, own = load("unused", base=recipes.science_lm(tmp_path))[1], torch.device("cuda", 3)
    current = []

    @contextmanager
    def device(place):
        current.append(place)
        yield
        current.pop()

    def pin_memory(tensor):
        tensor.pinned_for = current[-1]
        return tensor

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    data = ScienceData(settings, Origin(str(settings.model.name_or_path)).tokenizer, 96)
    with data.training(World(device=own)) as stream:
        inputs, *_ = next(stream).inputs
    assert {v.pinned_for for v in vars(inputs).values() if isinstance(v, torch.Tensor)} == {own}
