"""One update of the real model on fake tensors: the operations that it runs, and its memory."""

import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.training.support import load
from tests.training.test_plan import EVERY_PASS
from trainer.compute.world import World
from trainer.engine.budget import budgeted_plan, recomputed_flops
from trainer.engine.engine import Engine
from trainer.engine.plan import GIB, Cluster
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.path import MetricPath, PathConfig
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.distill import flow
from trainer.recipes.ursa.distill.update import Distiller, Teacher

LAYERS, TOKENS = 28, 33_601
# Of one sequence through all layers, forward.
ATTENTION_FLOPS = LAYERS * 4 * TOKENS**2 * 2048


class Trace(TorchDispatchMode):
    """The backbone's work, and the peak total of all storages, which FSDP frees by resizing."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.sizes, self.total, self.peak, self.paused = {}, 0, 0, False
        self.work = Counter()
        resize = torch.UntypedStorage.resize_
        monkeypatch.setattr(
            torch.UntypedStorage, "resize_", lambda s, size: (resize(s, size), self.note(s))[0]
        )
        infer = ShardingPropagator._propagate_tensor_meta_non_cached

        def infer_unseen(*arguments):
            """DTensor finds shapes by running on whole tensors, which a real run never makes."""
            self.paused = True
            try:
                return infer(*arguments)
            finally:
                self.paused = False

        monkeypatch.setattr(ShardingPropagator, "_propagate_tensor_meta_non_cached", infer_unseen)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operation(*args, **(kwargs or {}))
        if "scaled_dot_product" in operation.name():
            direction = "backward" if "backward" in operation.name() else "forward"
            self.work[direction] += len(args[0]) / LAYERS
        elif operation is torch.ops.aten.mm.default:
            self.work["matmul FLOPs"] += 2 * args[0].shape[1] * result.numel()
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or self.paused):
                self.note(tensor.untyped_storage())
        return result

    def note(self, storage):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.forget, id(storage))
        self.total += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.total)

    def forget(self, key):
        self.total -= self.sizes.pop(key)


class NormOfAGPU(torch.autograd.Function):
    """It holds what CUDA's fused norm does. The CPU's keeps two fp32 copies."""

    @staticmethod
    def forward(context, x, shape, weight, epsilon):
        context.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(context, gradient):
        x, weight, _ = context.saved_tensors
        return torch.empty_like(x), None, torch.empty_like(weight), None


def traced_update(settings, world, recomputation, monkeypatch):
    config, engine = TransformerConfig(), Engine(settings, world, recomputation)
    shapes = {name: weight.shape for name, weight in URSA(config).named_parameters()}
    monkeypatch.setattr("torch.nn.functional.rms_norm", NormOfAGPU.apply)
    # Fake tensors' own bookkeeping would keep `to_empty` from replacing an adapter.
    monkeypatch.setattr(weakref, "getweakrefs", lambda _: [])
    monkeypatch.setattr(World, "each", lambda _, action: action())  # A fake flag has no value.
    monkeypatch.setattr(flow, "_signals", lambda *_: [])  # Nor has a fake codebook.
    with FakeTensorMode(allow_non_fake_inputs=True), Trace(monkeypatch) as trace:
        teacher = Teacher(
            config=config,
            weights=lambda name, rows: torch.empty(rows.stop - rows.start, *shapes[name][1:]),
            path=MetricPath(torch.empty(64_000, 6), PathConfig(alpha=1.0)),
            grid=(13, 40, 64),
            negative_ids=torch.zeros(1, 320, dtype=torch.long),
        )
        distiller = Distiller(settings, engine, teacher)
        # As in every update but the first, there is optimiser state.
        for learner in engine.learners.values():
            for weight in learner._parameters:
                weight.grad = torch.zeros_like(weight)
            learner.step(0)
        distiller.update(settings.distill.pairing_steps + 1, teacher.negative_ids)
    assert distiller.previous.shape == (world.size, 13, 40, 64)
    return trace, engine.meter


@pytest.fixture
def world(gpus):
    dist.init_process_group("fake", rank=0, world_size=gpus, store=FakeStore())
    yield World(size=gpus, ranks_per_node=gpus)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "gpus", "card", "attention", "most_pflop", "most_gib"),
    [
        ({"config": "distill_dimo", **EVERY_PASS}, 8, 80, 24, 8.8, 72),
        ({"config": "ursa_1.7b_video_1step"}, 8, 80, 9, 3.3, 72),
        ({"config": "ursa_1.7b_video_1step"}, 1, 80, 9, 3.3, 70),
        ({"config": "ursa_1.7b_video_1step", "distill.lora_rank": 64}, 1, 24, 11, 4.6, 22),
    ],
    ids=["users", "1step", "one GPU", "LoRA on 24 GB"],
)
def test_work_and_memory(changes, gpus, card, attention, most_pflop, most_gib, world, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    recipe, settings = load(
        "unused", {"parallel.sharding": "zero3", "training.compile": False}, changes
    )
    plan, recomputation = budgeted_plan(settings, Cluster(gpus, card), recipe.workload)
    trace, meter = traced_update(settings, world, recomputation, monkeypatch)

    units = trace.work["forward"] + 2.5 * trace.work["backward"]
    flops = units * ATTENTION_FLOPS + trace.work["matmul FLOPs"]
    assert units == pytest.approx(attention)
    assert flops <= most_pflop * 1e15
    assert trace.peak < most_gib * GIB

    workload = plan.workload
    assert meter._passes == workload.forward_passes
    assert meter._flops == pytest.approx(workload.flops, rel=0.01)
    # `plan` has the head too, and takes attention's backward pass as twice its forward one.
    planned = workload.flops + recomputed_flops(workload, recomputation)
    assert planned == pytest.approx(flops - trace.work["backward"] * ATTENTION_FLOPS / 2, rel=0.06)
    assert plan.total == pytest.approx(trace.peak, rel=0.03)
