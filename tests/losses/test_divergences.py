import random

import pytest
import torch

from fusedloss import dimo_bridge, guided_kl, guided_kl_from_logits
from tests.losses.reference import VOCABULARIES, check, network, randn, tensor

directions = pytest.mark.parametrize("direction", ["forward", "reverse", "jeffrey"])


def pair(tokens, vocabulary, guided=False):
    return network("student_", tokens, vocabulary, 8, guided=guided) | network(
        "teacher_", tokens, vocabulary, 12, guided=guided
    )


def logit_pair(tokens, vocabulary):
    return {f"{side}_logits": randn(*tokens, vocabulary) for side in ("student", "teacher")}


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_kl_and_bridge_match_fp64(backend, vocabulary):
    inputs = pair((2, 1), vocabulary, guided=True)
    scale = tensor([7.0, 1.0])
    check(guided_kl, inputs | {"scale": scale}, backend)
    inputs |= network("aux_", (2, 1), vocabulary, 5)
    scales = {"student_scale": 3.0, "teacher_scale": scale, "reverse_weight": 0.5}
    check(dimo_bridge, inputs | scales, backend)
    check(guided_kl_from_logits, logit_pair((1,), vocabulary) | {"direction": "jeffrey"}, backend)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_options_matches_fp64(backend, set_chunk_rows, seed):
    draw = random.Random(seed)
    set_chunk_rows(draw.randint(1, 5))
    tokens = draw.choice([(5,), (2, 3), (3, 1), (1, 4)])
    vocabulary = draw.choice([2, 33, 2047, 2048, 2049, 4500])
    inputs = pair(tokens, vocabulary, guided=True)
    inputs.pop(draw.choice(["student_uncond", "teacher_uncond", None]), None)
    scale = draw.choice([2.5, randn(tokens[0]) + 2])
    inputs["temperature"] = draw.choice([0.5, 1.0, 2.0])
    inputs["token_weight"] = randn(*draw.choice([tokens, (*tokens[:-1], 1), ()])).abs()
    kl = inputs | {"scale": scale, "direction": ["forward", "reverse", "jeffrey"][seed % 3]}
    check(guided_kl, kl, backend, upstream=draw.choice([1.0, -3.0, 65536.0]))

    for side in ("student", "teacher"):
        weight = kl.pop(f"{side}_weight")
        kl[f"{side}_logits"] = kl.pop(f"{side}_hidden") @ weight.T
        if f"{side}_uncond" in kl:
            kl[f"{side}_uncond"] = kl[f"{side}_uncond"] @ weight.T
            inputs[f"{side}_scale"] = scale
    check(guided_kl_from_logits, kl, backend, upstream=0.3)

    inputs |= network("aux_", tokens, vocabulary)
    inputs["forward_weight"], inputs["reverse_weight"] = [(1, 0), (0, 1), (0.7, 2)][seed % 3]
    check(dimo_bridge, inputs, backend, upstream=2.0)


@directions
@pytest.mark.parametrize(("vocabulary", "spread"), [(17, 1), (17, 12), (64_000, 1)])
def test_a_student_near_its_teacher_keeps_its_digits(backend, direction, vocabulary, spread):
    """The KL here is about 5e-7, which is no more than the rounding of a log-sum-exp."""
    teacher = randn(2, vocabulary, std=spread)
    teacher[:, :8] = teacher.amax(1, keepdim=True)
    student = teacher + randn(2, vocabulary, std=1e-3)
    inputs = {"student_logits": student, "teacher_logits": teacher, "direction": direction}
    check(guided_kl_from_logits, inputs, backend, tolerance=2e-3)


def test_a_head_near_its_teacher_keeps_its_digits(backend):
    inputs = network("teacher_", (3,), 1025)
    inputs["student_weight"] = inputs["teacher_weight"]
    inputs["student_hidden"] = inputs["teacher_hidden"] + randn(3, 8, std=1e-3)
    check(guided_kl, inputs, backend, tolerance=2e-3)


@pytest.mark.parametrize("reverse_weight", [0.0, 1.0])
def test_an_aux_near_its_teacher_keeps_its_digits(backend, reverse_weight):
    inputs = pair((3,), 1025) | {"reverse_weight": reverse_weight}
    inputs["aux_weight"] = inputs["teacher_weight"]
    inputs["aux_hidden"] = inputs["teacher_hidden"] + randn(3, 12, std=1e-3)
    check(dimo_bridge, inputs, backend, tolerance=2e-3)


@pytest.mark.parametrize("kind", ["minus_infinity", "very_large"])
def test_heads_with_extreme_logits(backend, kind):
    inputs = pair((3,), 4200) | network("aux_", (3,), 4200)
    for side in ("student", "teacher", "aux"):
        hidden, weight = inputs[f"{side}_hidden"], inputs[f"{side}_weight"]
        if kind == "very_large":
            hidden.mul_(1000).round_(), weight.mul_(64).round_().div_(64)  # The matmul is exact.
        elif side != "student":
            hidden[:, 0], weight[:2100, 0] = 1.0, -torch.inf
    check(dimo_bridge, inputs, backend)
    del inputs["aux_hidden"], inputs["aux_weight"]
    check(guided_kl, inputs, backend)


@directions
def test_a_student_equal_to_its_teacher_gets_exactly_nothing(backend, direction):
    hidden, weight, uncond = network("", (3,), 1025, guided=True).values()
    guidance = {"teacher_uncond": uncond, "student_uncond": uncond, "scale": 7.0}
    weight.requires_grad_()
    loss = guided_kl(
        hidden, weight, hidden, weight, **guidance, direction=direction, backend=backend
    )
    loss.backward()
    assert loss == 0
    assert not weight.grad.any()


@directions
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
def test_codes_that_both_sides_rule_out(backend, direction, mask):
    inputs = logit_pair((2,), 4200)
    for logits in inputs.values():
        logits[0, :2100] = logits[1, 1::2] = mask  # Row 0 begins with a whole block of them.
    check(guided_kl_from_logits, inputs | {"direction": direction, "temperature": 0.5}, backend)


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(("side", "direction"), [("teacher", "forward"), ("student", "reverse")])
def test_codes_that_only_the_first_distribution_rules_out(backend, side, direction, mask):
    inputs = logit_pair((2,), 100)
    inputs[f"{side}_logits"][:, 10:] = mask
    check(guided_kl_from_logits, inputs | {"direction": direction}, backend)


def test_ruling_out_a_code_that_the_teacher_allows_costs_infinity(backend):
    inputs = logit_pair((2,), 17)
    inputs["student_logits"][0, 3] = -torch.inf
    assert guided_kl_from_logits(**inputs, backend=backend) == torch.inf


def test_guidance_keeps_ruled_out_codes_out(backend):
    inputs = logit_pair((2,), 17) | {"teacher_uncond": randn(2, 17)}
    kept = {name: logits[:, :9].clone() for name, logits in inputs.items()}
    for logits in inputs.values():
        logits[:, 9:] = -torch.inf
    torch.testing.assert_close(
        guided_kl_from_logits(**inputs, scale=7.0, backend=backend),
        guided_kl_from_logits(**kept, scale=7.0, backend=backend),
    )


def test_padding_of_weight_zero_may_hold_anything(backend):
    student, teacher = logit_pair((3,), 17).values()
    teacher[1], teacher[2] = -torch.inf, torch.nan
    weights = tensor([3.0, 0.0, 0.0])
    loss = guided_kl_from_logits(
        student.requires_grad_(), teacher, token_weight=weights, backend=backend
    )
    loss.backward()
    torch.testing.assert_close(loss, guided_kl_from_logits(student[:1], teacher[:1]))
    assert student.grad[0].isfinite().all()
    assert not student.grad[1:].any()


@directions
@pytest.mark.parametrize("side", ["student", "teacher"])
def test_a_nan_is_not_hidden(backend, direction, side):
    inputs = logit_pair((2,), 17)
    inputs[f"{side}_logits"][1, 4] = torch.nan
    assert guided_kl_from_logits(**inputs, direction=direction, backend=backend).isnan()


# At 1e30, fp64 autograd itself loses the reverse gradient.
@pytest.mark.parametrize(
    ("direction", "size"), [("jeffrey", 7), ("jeffrey", 30), ("jeffrey", 1e4), ("forward", 1e30)]
)
def test_very_large_logits(backend, direction, size):
    inputs = {name: logits * size for name, logits in logit_pair((3,), 1025).items()}
    check(guided_kl_from_logits, inputs | {"direction": direction}, backend)


@directions
def test_a_large_common_offset_changes_nothing(backend, direction):
    inputs = {name: logits + 1e4 for name, logits in logit_pair((3,), 1025).items()}
    check(guided_kl_from_logits, inputs | {"direction": direction}, backend)


@pytest.mark.parametrize("frozen", ["student_weight", "student_hidden"])
def test_a_frozen_part_gets_no_gradient(backend, frozen):
    check(guided_kl, pair((3,), 33), backend, frozen=[frozen])


def test_only_the_unconditional_branch_needs_a_gradient(backend):
    inputs = logit_pair((3,), 33) | {"student_uncond": randn(3, 33), "scale": 2.0}
    check(guided_kl_from_logits, inputs, backend, frozen=["student_logits"])


def test_float64_passes_gradcheck():
    hidden, weight, *teacher = (value.double() for value in pair((2,), 5).values())
    assert torch.autograd.gradcheck(
        lambda *student: guided_kl(*student, *teacher, temperature=2.0, direction="jeffrey"),
        (hidden.requires_grad_(), weight.requires_grad_()),
    )


@pytest.mark.parametrize("direction", ["reverse", "jeffrey"])
def test_fp16_logits_with_a_finite_mask_have_finite_gradients(backend, direction):
    student, teacher = randn(2, 3, 17, dtype=torch.float16)
    teacher[:, 8:] = -1e4
    student.requires_grad_()
    loss = guided_kl_from_logits(student, teacher, direction=direction, backend=backend)
    log_q, log_p = student.double().log_softmax(1), teacher.double().log_softmax(1)
    mass = log_q.exp() if direction == "reverse" else (log_q.exp() - log_p.exp()) / 2
    expected = (mass * (log_q - log_p)).sum(1).mean()
    gradients = [torch.autograd.grad(value, student) for value in (loss, expected)]
    torch.testing.assert_close(*gradients)
