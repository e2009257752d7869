import re

import pytest
import torch

from fusedloss import NoiseKey
from tests.losses.reference import randn, tensor
from tests.losses.test_every_operation import case

CODEBOOK = "codebook_cross_entropy"
MISTAKES = [
    ("guided_kl", "student_hidden", randn(8), "student_hidden has shape [8]"),
    ("guided_kl", "student_hidden", [1.0], "student_hidden must be a tensor, not list"),
    ("guided_kl", "student_weight", randn(8, 40), "expected [vocabulary, 8]"),
    ("guided_kl", "student_weight", randn(40, 8).long(), "student_weight must be float16"),
    ("guided_kl", "teacher_weight", randn(41, 8), "vocabulary of 41, but the student's is 40"),
    ("guided_kl", "teacher_weight", randn(40, 8).to("meta"), "teacher_weight is on meta"),
    ("guided_kl", "teacher_hidden", randn(4, 8), "teacher_hidden has tokens of shape [4]"),
    ("guided_kl", "teacher_uncond", randn(2, 1, 8), "teacher_uncond has shape [2, 1, 8]"),
    ("guided_kl", "scale", randn(3), "expected a number or [2]"),
    ("guided_kl", "scale", [7, 1], "or a tensor with one for each sample, not [7, 1]"),
    ("guided_kl", "temperature", None, "temperature must be a number, not None"),
    ("cross_entropy", "weight", torch.nn.Linear(8, 40), "not Linear; pass its .weight"),
    ("cross_entropy", "ignore_index", "pad", "ignore_index must be an integer"),
    ("guided_kl", "scale", float("nan"), "scale must be finite"),
    ("guided_kl", "temperature", 0, "temperature must be positive"),
    ("guided_kl", "temperature", tensor(2.0).requires_grad_(), "temperature must be a number"),
    ("guided_kl", "token_weight", randn(3), "does not broadcast to the tokens' [2, 2]"),
    ("guided_kl", "token_weight", randn(2, 2).requires_grad_(), "pass token_weight.detach()"),
    ("guided_kl", "direction", "backward", 'direction must be "forward"'),
    ("guided_kl", "backend", "cuda", 'backend must be "auto"'),
    ("guided_kl_from_logits", "teacher_uncond", randn(2, 2, 4), "teacher_uncond has shape"),
    ("dimo_bridge", "aux_weight", randn(4, 8), "aux_weight has a vocabulary of 4"),
    ("dimo_bridge", "teacher_scale", randn(2, 2), "teacher_scale has shape [2, 2]"),
    ("dimo_bridge", "reverse_weight", float("inf"), "reverse_weight must be finite"),
    ("cross_entropy", "labels", randn(2, 2), "labels must be integers"),
    ("cross_entropy", "labels", tensor([1, 2, 3, 4]), "labels has shape [4]; expected [2, 2]"),
    ("cross_entropy", "labels", tensor([[1, 2], [40, 3]]), "but token [1, 0] has 40"),
    ("cross_entropy", "labels", tensor([[1, -1], [2, 3]]), "in [0, 40) or -100"),
    ("cross_entropy", "label_smoothing", 1.5, "label_smoothing must be between 0 and 1"),
    ("cross_entropy", "softcap", 0.0, "softcap must be positive"),
    ("cross_entropy", "reduction", "batchmean", 'reduction must be "mean"'),
    (CODEBOOK, "hidden", randn(4, 8), "expected [batch, length, width]"),
    (CODEBOOK, "codebook_weights", [1, 1, 1], "do not split into 3 codebooks"),
    (CODEBOOK, "codebook_weights", [1, 1, 1, 1], "codebook_weights has 4"),
    (CODEBOOK, "codebook_weights", [0, 0], "not all 0"),
    (CODEBOOK, "codebook_weights", tensor([1, -2]), "codebook_weights must be at least 0"),
    (CODEBOOK, "counts", tensor([1]), "counts has shape [1]; expected [2]"),
    (CODEBOOK, "labels", tensor([[[0, 0], [0, 20]]] * 2), "token [0, 1] of codebook 1 has 20"),
    ("guided_sample", "key", 7, "key must be a fusedloss.NoiseKey"),
    ("guided_sample", "temperature", -1.0, "temperature must be positive"),
]


@pytest.mark.parametrize(
    ("name", "argument", "value", "message"), MISTAKES, ids=[row[3] for row in MISTAKES]
)
def test_a_mistake_is_named(name, argument, value, message):
    operation, inputs = case(name)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        operation(**inputs | {argument: value})


@pytest.mark.parametrize("name", ["guided_sample", "guided_kl", "guided_kl_from_logits"])
def test_a_scale_with_nothing_to_guide_is_reported_at_the_callers_line(name):
    operation, inputs = case(name)
    inputs = {key: value for key, value in inputs.items() if not key.endswith("uncond")}
    with pytest.warns(UserWarning, match="scale=7.0 has no effect without .*uncond") as caught:
        operation(**inputs | {"scale": 7.0})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("fields", [{"seed": -1}, {"seed": 0.5}, {"seed": 0, "step": 2**63}])
def test_a_key_holds_whole_numbers_in_range(fields):
    with pytest.raises((TypeError, ValueError), match=f"NoiseKey.{list(fields)[-1]} must be"):
        NoiseKey(**fields)


def test_triton_refuses_float64():
    operation, inputs = case("guided_kl", torch.float64)
    with pytest.raises(TypeError, match='use backend="torch" for float64'):
        operation(**inputs, backend="triton")
