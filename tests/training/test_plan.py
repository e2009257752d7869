"""`plan`, against a measured run and against a trace of the real model's update."""

import ctypes
import json
import shutil
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.training.ranks import Ranks
from tests.training.support import TEACHER, arguments, load, metrics
from trainer.commands.plan import print_plan
from trainer.engine.engine import Engine
from trainer.engine.learner import Learner
from trainer.engine.world import World
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.path import MetricPath, PathConfig
from trainer.models.ursa.transformer import URSA
from trainer.recipes.distill.update import Distiller, Teacher

EVERY_PASS = {
    "distill.kd_min_t": 0,
    "distill.teacher_cfg_trunc": 1,
    "distill.teacher_cfg_warmup_steps": 0,
}


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def figures(settings, gpus=8, memory=80, as_json=True):
        print_plan(settings, gpus, memory, 8, as_json)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return figures


@pytest.fixture(scope="module")
def larger_teacher(tmp_path_factory):
    folder = shutil.copytree(TEACHER, tmp_path_factory.mktemp("larger") / "teacher")
    path = folder / "transformer/config.json"
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"lm_vocab_size": 30, "lm_head_size": 64, "vocab_size": 20_000, "bov_token_id": 26}
    path.write_text(json.dumps(sizes))
    shapes = URSA(TransformerConfig(**sizes)).state_dict()
    weights = {name: 0.02 * torch.randn(weight.shape).half() for name, weight in shapes.items()}
    save_file(weights, path.with_name("diffusion_pytorch_model.safetensors"))
    return folder


def return_freed_memory():
    """Or the peak would include whatever malloc happened to keep."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 16)


@pytest.mark.skipif(sys.platform != "linux", reason="tunes glibc's malloc")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_the_plan_is_within_a_fifth_of_a_measured_run(
    checkpointing, plan, larger_teacher, tmp_path
):
    tiny = EVERY_PASS | {"training.max_train_steps": 2, "training.device": "cpu"}
    tiny |= {"training.activation_checkpointing": checkpointing, "distill.batch_size_per_gpu": 2}
    large = tiny | {"distill.teacher_ckpt": larger_teacher, "distill.height": 32}
    large |= {"distill.width": 32}
    planned, measured = [], []
    for name, changes in (("tiny", tiny), ("large", large)):
        settings = arguments(tmp_path / name, changes)
        Ranks(settings, prepare=return_freed_memory).succeed()
        planned.append(plan(settings, gpus=1))
        measured.append(metrics(tmp_path / name)[-1])
    # The tiny run shows what Python and the libraries take.
    assert planned[1]["total_gib"] - planned[0]["total_gib"] == pytest.approx(
        measured[1]["peak_memory_gib"] - measured[0]["peak_memory_gib"], rel=0.2
    )
    assert planned[1]["forward_passes"] == measured[1]["backbone_passes"]
    saved = sum(file.stat().st_size for file in tmp_path.glob("large/checkpoints/step-*/*"))
    assert planned[1]["checkpoint_gb"] == pytest.approx(saved / 1e9, rel=0.01)


class LiveBytes(TorchDispatchMode):
    """The peak total of all storages. FSDP frees a storage by resizing it."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.sizes, self.total, self.peak, self.paused = {}, 0, 0, False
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


@pytest.fixture
def eight_pretend_ranks():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield World(size=8, ranks_per_node=8)
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_whole_update_of_the_real_model_on_fake_tensors(plan, eight_pretend_ranks, monkeypatch):
    real = {"config": "distill_dimo", "parallel.sharding": "zero3"}
    planned = plan(arguments("unused", EVERY_PASS, real))
    settings, config = load("unused", EVERY_PASS, real)[1], TransformerConfig()
    shapes = {name: weight.shape for name, weight in URSA(config).named_parameters()}
    engine = Engine(settings, eight_pretend_ranks)
    monkeypatch.setattr(Learner, "_global_norm", lambda *_: 2.0)  # Fake tensors have no values.
    # As on a GPU. The CPU's norm would keep fp32 copies.
    monkeypatch.setattr("torch.nn.functional.rms_norm", lambda *a: torch._fused_rms_norm(*a)[0])

    with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes(monkeypatch) as live:
        teacher = Teacher(
            config=config,
            weights=lambda name, rows: torch.empty(rows.stop - rows.start, *shapes[name][1:]),
            path=MetricPath(torch.empty(64_000, 6), PathConfig(alpha=1.0)),
            grid=(13, 40, 64),
            negative_ids=torch.zeros(1, 320, dtype=torch.long),
        )
        distiller = Distiller(settings, engine, teacher)
        # As in every update but the first, the student has its optimiser state.
        student = distiller.student.trained().values()
        for weight in student:
            weight.grad = torch.zeros_like(weight)
        engine.learners["student"].step(0)
        distiller.update(1, teacher.negative_ids)

    assert distiller.previous.shape == (8, 13, 40, 64)
    assert engine.meter._passes == planned["forward_passes"]
    assert 8 * engine.meter._flops == pytest.approx(planned["flops_per_step"], rel=0.01)
    assert planned["total_gib"] == pytest.approx(live.peak / 2**30, rel=0.1)


@pytest.mark.parametrize(
    "name", ["distill_dimo", "ursa_1.7b_video", "ursa_0.6b_video", "ursa_1.7b_image"]
)
def test_shipped_configs_fit_on_eight_gpus(name, plan):
    assert plan([f"config={name}"])["total_gib"] < 72


def test_the_advice_for_a_run_that_does_not_fit_can_be_followed(plan):
    settings = ["config=ursa_1.7b_video", "parallel.sharding=replicated"]
    settings += ["training.activation_checkpointing=false", "distill.batch_size_per_gpu=4"]
    planned = plan(settings, memory=40)
    changes = " ".join(planned["total_gib_with"]).split()
    assert not planned["fits"]
    assert plan(settings + changes, memory=40)["fits"]
    assert all(change in plan(settings, memory=40, as_json=False) for change in changes)
    assert "No setting makes it fit" in plan(settings, memory=1, as_json=False)
