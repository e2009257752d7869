"""The bill that `plan` gives, and the time left that a run shows."""

import json
import re
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import profile

from tests.training.support import GOLDEN, arguments, load
from tests.training.test_target import STAGED
from trainer.compute.gpus import gpu_called
from trainer.engine.budget import budgeted_plan
from trainer.engine.metrics import Meter
from trainer.engine.plan import GIB, Cluster
from trainer.io import terminal
from trainer.models.ursa.decoders import DecoderFolder, outline_decoder
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.sizes import decoding_cost
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.denoise.recipe import Denoise
from trainer.recipes.ursa.distill.target import Target

REAL = {"config": "ursa_1.7b_video_1step"}


@pytest.fixture
def plan(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(terminal.console, "stderr", False)
    return lambda *typed: json.JSONDecoder().raw_decode(command("plan", *typed, "--json"))[0]


@pytest.mark.parametrize(
    ("called", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA GeForce RTX 4090", "4090"),
        ("l40s", "L40S"),
        ("NVIDIA L40", None),
    ],
)
def test_gpus_are_known_by_their_drivers_names(called, name):
    assert getattr(gpu_called(called), "name", None) == name


def test_the_bill_of_the_main_job(plan, command):
    typed = ["config=ursa_1.7b_video_1step", "--gpu", "A100", "--price", "1.5", "--gpus", "16"]
    bill = plan(*typed)
    stages = bill["stages"]
    names = ["pool", "target", "teacher evaluation", "pairing", "bridge"]
    assert list(stages) == [*names, "evaluation", "previews", "decoder"]
    for figure in ("hours", "price", "disk_gb"):
        assert bill[figure] == pytest.approx(sum(stage[figure] for stage in stages.values()))
    # A forward pass is 354 TFLOP, and the teacher's 49 predictions take two each.
    seconds = 354e12 / (0.4 * 312e12)
    assert bill["one_sample"]["teacher"]["seconds"] == pytest.approx(98 * seconds, rel=0.03)
    assert bill["one_sample"]["student"]["price"] == pytest.approx(seconds * 1.5 / 3600, rel=0.06)
    assert stages["pool"]["hours"] == pytest.approx(4000 * 38 * seconds / 16 / 3600, rel=0.03)
    assert stages["pool"]["price"] == pytest.approx(stages["pool"]["hours"] * 16 * 1.5)
    assert 8 * plan("config=ursa_1.7b_video_1step")["hours"] <= 148
    text = command("plan", *typed)
    assert re.search(rf"bridge .* {stages['bridge']['price']:,.2f}", text)
    assert "One clip from the student" in text
    assert "Give the nearest of: B200" in command("plan", *typed, "--gpu", "T4", status=2)


@pytest.mark.parametrize(("gpus", "memory", "rank"), [(8, 79, 0), (1, 23, 64)])
def test_the_targets_memory_is_that_of_its_own_run(gpus, memory, rank, plan, tmp_path):
    changes = {"distill.lora_rank": rank, "parallel.sharding": "zero3"}
    fit = Target(tmp_path).fitting(load(tmp_path, changes, REAL)[1])
    own = budgeted_plan(fit, Cluster(gpus, memory), Denoise.workload)[0]
    bill = plan(*arguments(tmp_path, changes, REAL), "--gpus", gpus, "--gpu-memory", memory)
    assert bill["stages"]["target"]["memory_gib"] == own.total / GIB > 0.8 * memory


def test_the_budget_holds_in_pairing_too(plan):
    for memory in range(40, 80, 3):
        typed = ["config=ursa_1.7b_video_1step", "training.gradient_accumulation_steps=2"]
        assert plan(*typed, "--gpus=64", "--gpu-memory", memory)["fits"]


@pytest.mark.parametrize("name", ["cosmos_vae", "checkpoint/vae"])
def test_the_decoders_memory_is_near_what_it_allocates(name):
    folder, grid = DecoderFolder(GOLDEN / name), (3, 16, 16)
    decoder = folder.load(torch.device("cpu"))
    with profile(profile_memory=True) as profiler:
        decoder.clip(torch.zeros(grid, dtype=torch.long))
    operators = (event for event in profiler.events() if not event.cpu_parent)
    changes = [e.cpu_memory_usage for e in sorted(operators, key=lambda e: e.time_range.start)]
    peak = torch.tensor(changes).cumsum(0).max() + sum(w.nbytes for w in decoder.parameters())
    cost = decoding_cost(outline_decoder(folder.config), grid)
    assert cost.memory == pytest.approx(int(peak), rel=0.25)


def test_reuse_is_not_charged_for(plan, command, tmp_path):
    command(*arguments(tmp_path / "first", STAGED))

    def flops(changes):
        stages = plan(*arguments(tmp_path / "second", STAGED | changes))["stages"]
        return stages["pool"]["flops"], stages["target"]["flops"]

    reuse, (pool, target) = {"distill.reuse": tmp_path / "first"}, flops({})
    assert flops(reuse) == (0, 0)
    assert flops(reuse | {"distill.target_lr": 0.5}) == (0, target)
    assert flops(reuse | {"distill.target_samples": 33}) == (2 * pool, target)


def test_every_stage_shows_the_time_left_in_the_whole_run(tmp_path, monkeypatch, command):
    """On a machine where time passes only as work is done, at 1 MFLOP/s."""
    clock, count, sample = SimpleNamespace(now=0.0), Meter.count, Sampler.sample

    def counting(meter, **work):
        clock.now += work.get("flops", 0) / 1e6
        count(meter, **work)

    def passing(network, codes, cond, uncond, adapter):
        config, sequences = network.config, len(codes) * (1 + (uncond is not None))
        flops = sequences * config.backbone_flops(21) + config.head_flops(codes.numel())
        clock.now += flops / 1e6
        return branches(network, codes, cond, uncond, adapter)

    def sampling(*given):
        with monkeypatch.context() as patch:
            patch.setattr(URSA, "branches", passing)
            return sample(*given)

    branches, shown = URSA.branches, []
    monkeypatch.setattr(Meter, "count", counting)
    monkeypatch.setattr(Sampler, "sample", sampling)
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(terminal.console, "print", lambda x, **_: shown.append((clock.now, str(x))))
    changes = {"distill.pairing_steps": 3, "training.max_train_steps": 6, "evaluation.holdout": 2}
    changes |= {
        "evaluation.every": 6,
        "distill.teacher_cfg_trunc": 1,
        "evaluation.teacher_steps": 20,
    }
    command(*arguments(tmp_path, STAGED | changes))

    titles = set()
    for when, line in shown:
        if match := re.match(r"(.*) \d+/\d+  (\S+) left(?: \((\S+) in the whole run\))?", line):
            title, here, in_all = match.groups()
            if in_all or title == "distill_dimo":
                hours, minutes, seconds = map(int, (in_all or here).split(":"))
                left = timedelta(hours=hours, minutes=minutes, seconds=seconds).total_seconds()
                assert when + left == pytest.approx(clock.now, rel=0.07), line
                titles.add(title)
    assert titles >= {"pool", "distill_dimo target", "teacher, reference", "distill_dimo"}
