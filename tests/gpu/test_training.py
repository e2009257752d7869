"""Every recipe on a GPU, against its plainest run on the CPU.

Without a GPU, the fp32 runs are a rehearsal on the CPU.
"""

import pytest
import torch

from tests.gpu.agreement import assert_agree
from tests.gpu.recipes import RECIPES, distill_through_a_target
from tests.training.support import run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AS_USERS_RUN = {
    "training.device": DEVICE,
    "training.activation_checkpointing": True,
    "training.memory_budget_gib": 8,
}
BF16 = AS_USERS_RUN | {"training.mixed_precision": "bf16"}
# In 16 bits, some of the codes that a run draws come out differently. On a CPU, bf16 is
# within 0.3 of fp32.
FP32_TOLERANCE, BF16_TOLERANCE = 0.01, 0.5

# The losses take Triton on a GPU, and may not fall back.
pytestmark = pytest.mark.filterwarnings("error:fusedloss is using")


@pytest.mark.parametrize("recipe", RECIPES, scope="module")
def test_fp32_agrees(base, on_the_cpu, tmp_path):
    run(tmp_path, AS_USERS_RUN, base)
    assert_agree(tmp_path, on_the_cpu, FP32_TOLERANCE)


# A target's aux starts equal to it, so in bf16 the first gradients are mostly rounding.
@pytest.mark.parametrize(
    "recipe", [r for r in RECIPES if r is not distill_through_a_target], scope="module"
)
@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_bf16_agrees(base, on_the_cpu, tmp_path):
    run(tmp_path, BF16, base)
    assert_agree(tmp_path, on_the_cpu, BF16_TOLERANCE)
