"""What holds for all the operations alike: dtypes, layouts, autocast and compilation."""

import gc
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fusedloss
from fusedloss import NoiseKey, guided_sample
from tests.losses.reference import (
    DEVICE,
    TOLERANCE,
    check,
    network,
    randn,
    random_labels,
    tensor,
)

DIVERGENCES = ["guided_kl", "dimo_bridge", "guided_kl_from_logits"]
LOSSES = [*DIVERGENCES, "cross_entropy", "per_token", "codebook_cross_entropy"]
losses = pytest.mark.parametrize("name", LOSSES)


def case(name, dtype=torch.float32, length=2, vocabulary=40):
    """An operation and its arguments, with most options in use."""
    tokens = (2, length)
    common = {"token_weight": tensor([[0.5], [2.0]])}
    scale = tensor([3.0, 1.0])

    def head(prefix, guided=True):
        return network(prefix, tokens, vocabulary, dtype=dtype, guided=guided)

    if name == "guided_kl":
        inputs = head("student_") | head("teacher_") | common | {"scale": scale, "temperature": 2.0}
    elif name == "dimo_bridge":
        inputs = head("student_") | head("teacher_") | head("aux_", False) | common
        inputs |= {"student_scale": 2.0, "teacher_scale": scale, "reverse_weight": 0.5}
    elif name == "guided_kl_from_logits":
        names = ("student_logits", "teacher_logits", "teacher_uncond")
        inputs = {name: randn(*tokens, vocabulary, dtype=dtype) for name in names}
        inputs |= common | {"scale": scale, "direction": "jeffrey"}
    elif name == "guided_sample":
        inputs = head("") | {"scale": scale, "key": NoiseKey(1)}
    elif name == "codebook_cross_entropy":
        labels = random_labels(vocabulary // 2, 2, 2, length, ignored=0.3)
        inputs = head("", False) | {"labels": labels, "codebook_weights": [3, 1]}
    else:
        inputs = head("", False) | common | {"labels": random_labels(vocabulary, *tokens)}
        inputs |= {"softcap": 5.0, "reduction": "none" if name == "per_token" else "mean"}
        name = "cross_entropy"
    return getattr(fusedloss, name), inputs


def each_tensor(inputs, change):
    return {
        name: change(name, value) if isinstance(value, torch.Tensor) else value
        for name, value in inputs.items()
    }


def trainable(inputs):
    names = ("student_hidden", "student_weight", "student_logits", "hidden", "weight")
    return [inputs[name].requires_grad_() for name in names if name in inputs]


@losses
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("operands", ["default", "gpu_precision"])
def test_half_precision(request, backend, name, dtype, operands):
    if operands != "default":
        request.getfixturevalue(operands)
    check(*case(name, dtype), backend, TOLERANCE[dtype])


@losses
def test_autocast_over_fp32_weights(backend, gpu_precision, name):
    operation, inputs = case(name)
    inputs = each_tensor(inputs, lambda n, v: v.bfloat16() if n.endswith("hidden") else v)
    under_autocast = torch.autocast(DEVICE.type, torch.bfloat16)(operation)
    check(operation, inputs, backend, TOLERANCE[torch.bfloat16], call=under_autocast)


@losses
def test_autocast_costs_the_cpu_no_precision(name):
    operation, inputs = case(name)
    check(operation, inputs, "torch", call=torch.autocast("cpu", torch.bfloat16)(operation))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sampling_from_half_precision_is_sampling_from_its_values(backend, gpu_precision, dtype):
    hidden, weight = network("", (6,), 1025, dtype=dtype).values()
    with torch.autocast(DEVICE.type, dtype):
        codes = guided_sample(hidden, weight.float(), key=NoiseKey(0), backend=backend)
    assert torch.equal(codes, guided_sample(hidden.float(), weight.float(), key=NoiseKey(0)))


def test_fp16_gradients_survive_a_large_vocabulary_and_tiny_weights(backend, gpu_precision):
    """q − p is about 1e-7 here, next to fp16's smallest number."""
    inputs = network("teacher_", (2,), 131_072, dtype=torch.float16)
    inputs["teacher_weight"] *= 0.2
    inputs["student_weight"] = inputs["teacher_weight"]
    inputs["student_hidden"] = inputs["teacher_hidden"] * 1.05
    inputs["token_weight"] = tensor([1e-8, 2e-8])
    check(fusedloss.guided_kl, inputs, backend, TOLERANCE[torch.float16], upstream=1e12)


LAYOUTS = {
    "every_other": lambda _, value: torch.stack([value, value], -1)[..., 0],
    "transposed": lambda _, value: value.transpose(0, -1).contiguous().transpose(0, -1),
    "padded_rows": lambda _, value: torch.cat([value, value], -1)[..., : value.shape[-1]],
}


@losses
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(backend, name, layout):
    operation, inputs = case(name)
    check(operation, each_tensor(inputs, LAYOUTS[layout]), backend)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sampling_from_strided_inputs_leaves_them_alone(backend, layout):
    _, inputs = case("guided_sample", vocabulary=300)
    strided = each_tensor(inputs, LAYOUTS[layout])
    before = each_tensor(inputs, lambda _, value: value.clone())
    assert torch.equal(guided_sample(**strided, backend=backend), guided_sample(**inputs))
    assert all(torch.equal(strided[name], before[name]) for name in ("hidden", "weight", "uncond"))


@pytest.mark.parametrize("name", [*LOSSES, "guided_sample"])
def test_zero_tokens(backend, name):
    operation, inputs = case(name, length=0)
    leaves = trainable(inputs)
    result = operation(**inputs, backend=backend)
    assert result.shape == ((2, 0) if name in ("per_token", "guided_sample") else ())
    assert result.sum() == 0
    if name != "guided_sample":
        assert not any(gradient.any() for gradient in torch.autograd.grad(result.sum(), leaves))


@losses
def test_backward_twice_and_under_checkpointing(name):
    operation, inputs = case(name)
    leaves = trainable(inputs)
    loss = operation(**inputs).sum() * 3
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    recomputed = checkpoint(operation, **inputs, use_reentrant=False).sum() * 3
    for again in (loss, recomputed):
        torch.testing.assert_close(torch.autograd.grad(again, leaves), first, rtol=0, atol=0)


@losses
def test_evaluation_gives_the_same_value(backend, name):
    operation, inputs = case(name)
    trainable(inputs)
    with torch.inference_mode():
        evaluated = operation(**inputs, backend=backend)
    assert torch.equal(evaluated, operation(**inputs, backend=backend))


@losses
def test_second_derivatives_are_refused(name):
    operation, inputs = case(name)
    leaf = trainable(inputs)[0]
    loss = operation(**inputs).sum()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, leaf, create_graph=True)


@pytest.mark.parametrize("name", ["guided_kl", "dimo_bridge", "cross_entropy"])
def test_backward_needs_no_weight(name):
    """FSDP frees a unit's weights after its forward pass, and never regathers a frozen unit's."""
    operation, inputs = case(name)
    hidden = trainable(inputs)[0]
    (expected,) = torch.autograd.grad(operation(**inputs), hidden)
    loss = operation(**inputs)
    for key in ("weight", "student_weight", "teacher_weight", "aux_weight"):
        if key in inputs:
            inputs[key].detach().fill_(torch.nan)
    frozen = [weakref.ref(inputs.pop(key)) for key in list(inputs) if key.startswith("teacher_h")]
    gc.collect()
    assert all(ref() is None for ref in frozen)
    assert torch.equal(torch.autograd.grad(loss, hidden)[0], expected)


@losses
def test_compiles_as_one_graph(backend, name):
    operation, inputs = case(name)
    torch.compiler.reset()
    compiled = torch.compile(operation, fullgraph=True, backend="aot_eager")
    check(operation, inputs, backend, call=compiled)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_for_any_length(compiler):
    torch.compiler.reset()
    compiled = torch.compile(fusedloss.guided_kl, fullgraph=True, dynamic=True, backend=compiler)
    for length in (3, 5):
        check(*case("guided_kl", length=length), "auto", call=compiled)


def test_compiled_sampling_takes_a_new_key_each_step(backend):
    _, inputs = case("guided_sample")
    torch.compiler.reset()
    compiled = torch.compile(guided_sample, fullgraph=True, backend="aot_eager")
    for step in range(12):  # More than PyTorch would recompile for.
        inputs["key"] = NoiseKey(1, step)
        assert torch.equal(compiled(**inputs, backend=backend), guided_sample(**inputs))


@pytest.mark.parametrize("name", [*LOSSES, "guided_sample"])
def test_traces_on_fake_tensors(name):
    operation, inputs = case(name)
    expected = operation(**inputs)
    with FakeTensorMode() as mode:
        inputs = each_tensor(inputs, lambda _, value: mode.from_tensor(value))
        leaf = trainable(inputs)[0]
        result = operation(**inputs)
        if name != "guided_sample":
            assert torch.autograd.grad(result.sum(), leaf)[0].shape == leaf.shape
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)


def with_biases(inputs):
    heads = (name for name in ("", "student_", "teacher_", "aux_") if f"{name}weight" in inputs)
    return inputs | {f"{name}bias": randn(len(inputs[f"{name}weight"])) for name in heads}


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "guided_kl_from_logits"])
def test_heads_with_a_bias(backend, name):
    operation, inputs = case(name)
    check(operation, with_biases(inputs), backend)


def test_a_bias_rules_codes_in_and_out_of_sampling(backend):
    _, inputs = case("guided_sample", length=50)
    bias = torch.full((40,), -torch.inf, device=DEVICE).index_fill(0, tensor([3, 17]), 0)
    assert guided_sample(**inputs, bias=bias, backend=backend).unique().tolist() == [3, 17]


def test_a_bias_of_another_size_is_refused():
    operation, inputs = case("guided_kl")
    with pytest.raises(ValueError, match=r"teacher_bias has shape \[8\]; expected \[40\]"):
        operation(**inputs, teacher_bias=randn(8))
