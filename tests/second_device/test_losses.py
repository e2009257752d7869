"""The losses' torch back end off the CPU, where it takes none of the CPU's short cuts."""

import pytest
import torch

from tests.losses.reference import randn
from tests.losses.test_every_operation import LOSSES, case, each_tensor, trainable
from tests.second_device import child, device


def result_and_gradients(place, operation, inputs):
    inputs = each_tensor(inputs, lambda _, value: value.detach().to(place))
    leaves = trainable(inputs)
    result = operation(**inputs)
    gradients = torch.autograd.grad(result.sum(), leaves) if result.is_floating_point() else ()
    assert result.device.type == place
    return [tensor.detach().cpu().numpy() for tensor in (result, *gradients)]


@pytest.mark.parametrize("name", [*LOSSES, "guided_sample"])
def test_an_operation_gives_the_cpus_result(name):
    operation, inputs = case(name)
    inputs |= {"bias": randn(40)} if name == "cross_entropy" else {}
    inputs = each_tensor(inputs, lambda _, value: value.cpu())
    torch.testing.assert_close(
        child.call(result_and_gradients, device.NAME, operation, inputs),
        result_and_gradients("cpu", operation, inputs),
    )
