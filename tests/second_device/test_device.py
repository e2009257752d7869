"""The second device refuses what CUDA does, and so catches a transfer that is missing."""

import copy
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.second_device import child
from tests.second_device.device import MIXED, NAME
from tests.training.support import arguments


def evaluate(expression):
    names = {"host": torch.tensor([1.0, 0.0]), "there": torch.tensor([2.0, 3.0], device=NAME)}
    return eval(expression, {"torch": torch, "copy": copy} | names).tolist()


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("there + host[0]", [3, 4]),
        ("there[host.long()]", [3, 2]),
        ("host.copy_(there)", [2, 3]),
        ("there[:1].mul_(2)._base", [4, 3]),
        ("copy.deepcopy(there).zero_() + there", [2, 3]),
        ("there.long().histc(2, 0, 4)", [0, 2]),
        ("torch.mul(there, 2, out=there.new_empty(0))", [4, 6]),
    ],
)
def test_what_cuda_allows(expression, wanted):
    assert child.call(evaluate, expression) == wanted


@pytest.mark.parametrize(
    "expression",
    [
        "there + host",
        "host[there.long() - 2]",
        "host[0].add_(there[0])",
        "torch.stack([there[0], host[0]])",
        "there.gather(0, host.long())",
        "there.index_put((host.long(),), host)",
        "torch.conv1d(host[None], there[None, None])",
        "there.normal_(generator=torch.Generator())",
        "there.numpy()",
        "there.long() @ there.long()",
    ],
)
def test_what_cuda_refuses(expression):
    with pytest.raises((RuntimeError, TypeError), match=f"{MIXED}|can't convert|CUDA has no"):
        child.call(evaluate, expression)


def autocast_types():
    ones = torch.ones(2, 2, device=NAME)
    with torch.autocast(NAME, torch.bfloat16):
        return (ones @ ones).dtype, (ones @ ones).softmax(0).dtype, (ones + ones).dtype


def test_autocast_narrows_matmuls_and_widens_softmax():
    assert child.call(autocast_types) == (torch.bfloat16, torch.float32, torch.float32)


def test_this_process_never_gets_the_device():
    child.call(evaluate, "there")
    assert not hasattr(torch, NAME)


def without_transfers_in(function):
    move = torch.Tensor.to

    def to(tensor, *args, **kwargs):
        is_removed = sys._getframe(1).f_code.co_qualname == function
        return tensor if is_removed else move(tensor, *args, **kwargs)

    return patch.object(torch.Tensor, "to", to)


@pytest.mark.parametrize("function", ["Decoder.clip", "send"])
def test_a_removed_transfer_is_caught_where_a_cpu_misses_it(function, tmp_path):
    changes = {"training.max_train_steps": 1, "evaluation.every": 1, "evaluation.holdout": 2}
    changes |= {"evaluation.teacher_steps": 2, "experiment.sample_every": 1}

    def train_on(kind):
        given = arguments(tmp_path / kind, changes | {"training.device": kind})
        child.call(child.command, *given, within=partial(without_transfers_in, function))

    train_on("cpu")
    with pytest.raises((RuntimeError, ValueError), match="device"):
        train_on("auto")
