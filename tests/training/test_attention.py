"""`training.attention`, as far as a CPU can show it."""

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention import SDPBackend
from torch.profiler import profile

from tests.training.support import assert_same_training, run
from trainer.compute import attention
from trainer.errors import UserError
from trainer.models.ursa.transformer import _attend

CPU = torch.device("cpu")
CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


@pytest.mark.parametrize(
    ("names", "operator"),
    [
        ("[math,flash]", "aten::_scaled_dot_product_attention_math"),
        ("[flash3,cudnn,flash,math]", "aten::_scaled_dot_product_flash_attention_for_cpu"),
    ],
)
def test_the_first_that_runs_is_taken(names, operator, tmp_path, baseline, monkeypatch):
    forward_operators, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def observed(query, *rest, **options):
        if forward_operators or query.shape[2] == 128:  # The back ends' trial.
            return attend(query, *rest, **options)
        with profile() as profiler:
            output = attend(query, *rest, **options)
        forward_operators.update(event.name for event in profiler.events())
        return output

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", observed)
    run(tmp_path, {"training.attention": names})
    assert operator in forward_operators
    assert_same_training(tmp_path, baseline)


def test_a_call_that_suits_none_of_the_list_still_runs():
    states, narrower = torch.ones(1, 1, 4, 8), torch.ones(1, 1, 4, 2)
    with attention.preferring(["flash"], CPU, torch.float32):
        output = torch.nn.functional.scaled_dot_product_attention(states, states, narrower)
    torch.testing.assert_close(output, narrower)


def test_back_ends_that_do_not_run_are_named(tmp_path, caplog):
    with pytest.raises(UserError, match=r"None of the back ends in training\.attention runs here"):
        run(tmp_path, {"training.attention": "[flash3,cudnn]"})
    assert "flash3 does not run here: No module named 'flash_attn_interface'" in caplog.text
    assert "cudnn does not run here" in caplog.text


def test_an_installed_flash_attention_is_active_for_the_run_only(monkeypatch):
    class Installed:
        def remove(self):
            pass

    monkeypatch.setitem(torch_attention._registry._FLASH_ATTENTION_IMPLS, "FA3", Installed)
    with attention.preferring(["flash4", "flash3", "flash"], CPU, torch.float32):
        assert torch_attention.current_flash_attention_impl() == "FA3"
    assert torch_attention.current_flash_attention_impl() is None


@pytest.mark.parametrize(
    ("chosen", "key_heads", "length", "generation", "order"),
    [
        ([], 8, 33_601, 9, [CUDNN, FLASH, EFFICIENT]),
        ([], 8, 33_600, 9, [FLASH, EFFICIENT]),
        ([], 4, 33_601, 9, [CUDNN, FLASH, EFFICIENT]),
        ([], 4, 33_601, 10, [FLASH, EFFICIENT]),
        ([EFFICIENT, CUDNN], 8, 33_601, 9, [EFFICIENT, CUDNN]),
        ([CUDNN, MATH], 8, 33_600, 9, [MATH]),
        ([CUDNN], 8, 33_600, 9, [FLASH, EFFICIENT]),
    ],
)
def test_cudnn_is_avoided_where_it_is_wrong(
    chosen, key_heads, length, generation, order, monkeypatch
):
    monkeypatch.setattr(attention, "_chosen", chosen)
    assert attention.long_sequence_order(key_heads, length, generation) == order


def test_short_bf16_sequences_on_a_cpu_attend_as_pytorch_does():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(3, heads, 9, 128, generator=generator).bfloat16() for heads in (6, 2, 2))
    exact = (part.double() for part in (q, k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*exact, enable_gqa=True)
    torch.testing.assert_close(_attend(q, k, v).double(), wanted, rtol=0, atol=0.03)
