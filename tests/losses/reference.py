"""The operations written the obvious way, on whole fp64 logits, and how to compare with them."""

import torch
import torch.nn.functional as F

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCABULARIES = [17, 1025, 64_000, 131_072, 262_144]
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def randn(*shape, dtype=torch.float32, std=1.0):
    return (torch.randn(shape) * std).to(DEVICE, dtype)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def random_labels(vocabulary, *shape, ignored=0.0):
    labels = torch.randint(vocabulary, shape)
    return labels.masked_fill(torch.rand(shape) < ignored, -100).to(DEVICE)


def network(prefix, tokens, vocabulary, width=8, dtype=torch.float32, guided=False):
    """Keyword arguments for one head, whose logits have a deviation of about 1.5."""
    inputs = {
        "hidden": randn(*tokens, width, dtype=dtype),
        "weight": randn(vocabulary, width, dtype=dtype, std=1.5 / width**0.5),
    }
    if guided:
        inputs["uncond"] = inputs["hidden"] + randn(*tokens, width, dtype=dtype, std=0.2)
    return {prefix + name: value for name, value in inputs.items()}


def guide(cond, uncond, scale):
    if uncond is None:
        return cond
    if isinstance(scale, torch.Tensor):
        scale = scale.reshape(-1, *[1] * (cond.ndim - 1))
    return uncond + scale * (cond - uncond)


def logits(hidden, weight, bias=None, uncond=None, scale=1.0):
    """Guides after the head, as the definition does."""
    uncond = None if uncond is None else F.linear(uncond, weight, bias)
    return guide(F.linear(hidden, weight, bias), uncond, scale)


def kl(log_p, log_q):
    possible = log_p > -torch.inf
    log_p, log_q = log_p.where(possible, 0), log_q.where(possible, 0)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def guided_kl_from_logits(
    student_logits,
    teacher_logits,
    teacher_uncond=None,
    student_uncond=None,
    scale=1.0,
    temperature=1.0,
    token_weight=1.0,
    direction="forward",
):
    log_q = (guide(student_logits, student_uncond, scale) / temperature).log_softmax(-1)
    log_p = (guide(teacher_logits, teacher_uncond, scale) / temperature).log_softmax(-1).detach()
    pairs = {"forward": [(log_p, log_q)], "reverse": [(log_q, log_p)]}
    pairs["jeffrey"] = pairs["forward"] + pairs["reverse"]
    values = sum(kl(*pair) for pair in pairs[direction]) / len(pairs[direction])
    return temperature**2 * (values * token_weight).mean()


def guided_kl(
    student_hidden,
    student_weight,
    teacher_hidden,
    teacher_weight,
    student_bias=None,
    teacher_bias=None,
    teacher_uncond=None,
    student_uncond=None,
    scale=1.0,
    **options,
):
    student = logits(student_hidden, student_weight, student_bias, student_uncond, scale)
    teacher = logits(teacher_hidden, teacher_weight, teacher_bias, teacher_uncond, scale)
    return guided_kl_from_logits(student, teacher, **options)


def dimo_bridge(temperature=1.0, forward_weight=1.0, reverse_weight=0.0, token_weight=1.0, **heads):
    """The surrogate loss of the DiMO paper, with g found by autograd."""
    student, teacher, aux = (
        logits(
            *(heads.get(f"{name}_{part}") for part in ("hidden", "weight", "bias", "uncond")),
            heads.get(f"{name}_scale", 1.0),
        )
        for name in ("student", "teacher", "aux")
    )
    aux = (aux / temperature).detach().requires_grad_()
    log_a, log_p = aux.log_softmax(-1), (teacher / temperature).log_softmax(-1).detach()
    divergence = forward_weight * kl(log_p, log_a) + reverse_weight * kl(log_a, log_p)
    (g,) = torch.autograd.grad(divergence.sum(), aux)
    return ((student - student.detach() + g).square().sum(-1) / 2 * token_weight).mean()


def cross_entropy(
    hidden, weight, labels, bias=None, token_weight=1.0, softcap=None, reduction="mean", **options
):
    z = logits(hidden, weight, bias)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    values = F.cross_entropy(z.flatten(0, -2), labels.flatten(), reduction="none", **options)
    values = values.view(labels.shape) * token_weight
    labelled = (labels != options.get("ignore_index", -100)).sum().clamp_min(1)
    return {"none": values, "sum": values.sum(), "mean": values.sum() / labelled}[reduction]


def codebook_sums(hidden, weight, labels, bias=None):
    z = logits(hidden, weight, bias).unflatten(-1, (labels.shape[1], -1)).permute(0, 3, 2, 1)
    return F.cross_entropy(z, labels, reduction="none").sum((0, 2))


def codebook_cross_entropy(hidden, weight, labels, codebook_weights, bias=None):
    shares = tensor(codebook_weights).double() / sum(codebook_weights)
    counts = (labels != -100).sum((0, 2)).clamp_min(1)
    return (shares * codebook_sums(hidden, weight, labels, bias) / counts).sum()


def assert_near(actual, expected, tolerance, name="value"):
    """The largest error, relative to the largest expected magnitude. NaN fails."""
    assert actual.shape == expected.shape, name
    error = (actual.detach().double() - expected.detach()).abs().max()
    size = expected.detach().abs().max()
    assert error <= tolerance * size, f"{name} is off by {error:.2e}, with a size of {size:.2e}"


def _leaves(inputs, frozen, dtype=None):
    def leaf(name, value):
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        trained = (
            name.endswith(("hidden", "_weight", "bias", "uncond", "logits")) or name == "weight"
        )
        trained = trained and name not in ("token_weight", *frozen)
        return value.detach().to(dtype or value.dtype).requires_grad_(trained)

    return {name: leaf(name, value) for name, value in inputs.items()}


def check(operation, inputs, backend, tolerance=3e-5, upstream=1.0, frozen=(), call=None):
    """Compare the value and every gradient with fp64, and see that no input was written to.

    Teacher and aux inputs require gradients too, and must get none.
    """
    ours, exact = _leaves(inputs, frozen), _leaves(inputs, frozen, torch.float64)
    tensors = {name: value for name, value in ours.items() if isinstance(value, torch.Tensor)}
    before = {name: value.detach().clone() for name, value in tensors.items()}
    actual = (call or operation)(**ours, backend=backend)
    expected = globals()[operation.__name__](**exact)
    assert actual.dtype in (torch.float32, torch.float64)
    assert_near(actual, expected, tolerance)
    (actual * upstream).sum().backward()
    (expected * upstream).sum().backward()
    for name, value in tensors.items():
        assert torch.equal(value, before[name]), f"{name} was overwritten"
        if exact[name].grad is None:
            assert value.grad is None, f"{name} got a gradient"
        else:
            assert_near(value.grad, exact[name].grad, tolerance, f"the gradient of {name}")
