"""After the first, an update of URSA never has the host wait for the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.recipes import denoise, distill, distill_through_a_target
from tests.gpu.test_training import DEVICE
from tests.training.support import load
from trainer.engine.loop import train

READS = ("aten::_local_scalar_dense", "aten::bincount", "aten::nonzero", "aten::masked_select")


class NoWaiting(TorchDispatchMode):
    """A GPU can tell by itself. A CPU shows only the operators that would read its values."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DEVICE == "cpu":
            assert operation.name() not in READS
            return operation(*args, **(kwargs or {}))
        torch.cuda.set_sync_debug_mode("error")
        try:
            return operation(*args, **(kwargs or {}))
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("recipe", [distill, distill_through_a_target, denoise], scope="module")
def test_an_update_reads_nothing_back(base, tmp_path, monkeypatch):
    changes = {"training.device": DEVICE, "training.ema_decay": 0.9}
    recipe_type, settings = load(tmp_path, changes, base)
    update, watched = recipe_type.update, []

    def watched_update(self, completed, batch):
        if not completed:
            return update(self, completed, batch)
        with NoWaiting():
            watched.append(update(self, completed, batch))

    monkeypatch.setattr(recipe_type, "update", watched_update)
    train(recipe_type, settings)
    assert watched
