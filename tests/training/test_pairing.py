"""A student's first updates, and the temperature in its head."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fusedloss import NoiseKey
from tests.training.ranks import Ranks
from tests.training.support import (
    PROMPTS,
    ROOT,
    TEACHER,
    arguments,
    assert_identical,
    metrics,
    run,
    student,
)
from trainer.compute.draws import Draws
from trainer.engine.metrics import Meter
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.recipes.ursa.distill import flow as flows

CPU = torch.device("cpu")
RATE = 0.3
PLAIN_SGD = "{target: torch.optim.SGD, params: {lr: 0.01, betas: null, eps: null, weight_decay: 0}}"


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    prompts = tmp_path_factory.mktemp("prompts") / "one.txt"
    prompts.write_text("a fox\n")
    return {
        "distill.prompt_source": prompts,
        "distill.teacher_steps": 3,
        "distill.target_samples": 3,
        "distill.target_steps": 1,
        "distill.pairing_steps": 2,
        "distill.pairing_lr": 0.01,
    }


@torch.no_grad()
def plain_flow(network, path, ids, noise, given=None):
    """The eight grids that the network is shown, and the sample. It has whole logits."""
    vectors, flow = path.vectors.double(), flows.Flow(path)
    grids, signals, means = [noise.clone()], flow.signals, []
    y = flow.noises[noise.flatten(1)].double()
    for step in range(8):
        if given is not None:
            grids[-1][:, 0] = given
        logits = network.visual_logits(ids, grids[-1]).double()
        means.append(logits.softmax(-1) @ vectors)
        if step < 7:
            before, now, following = (signals[max(0, step + n)] for n in (-1, 0, 1))
            # The line through the last two means, at the middle of this step.
            ahead = (following - now) / 2 / (now - before) if step else 0
            y += (following - now) * means[-1].lerp(means[max(0, step - 1)], -ahead)
        grids.append((y @ vectors.T if step < 7 else logits).argmax(-1).view_as(noise))
    if given is not None:
        grids[-1][:, 0] = given
    return grids[:-1], grids[-1]


@pytest.mark.parametrize(("steps", "places"), [(1, [0]), (4, [0, 2, 4, 6])])
def test_an_update_is_the_plain_formula(steps, places, paired, tmp_path, monkeypatch):
    monkeypatch.setattr(flows, "_LOGITS_AT_ONCE", 5 * 4 * 64)
    changes = {"distill.student_steps": steps, "distill.grad_clip": 0}
    changes |= {"optimizer_student": PLAIN_SGD, "distill.pairing_lr": RATE}
    changes |= {"optimizer_student.params.eps": "null", "training.max_train_steps": 1}
    run(tmp_path, paired | changes)

    teacher = URSACheckpoint(TEACHER, CPU)
    start = URSA.from_pretrained(tmp_path / "target/checkpoints/final")
    ids = teacher.tokenizer.encode(["a fox"] * 4, 8)
    noise = Draws(42, 0, range(4)).integers("start", 64, 2, 2, 3)
    way, end = plain_flow(start, teacher.path, ids, noise)
    network = copy.deepcopy(start).double().requires_grad_()
    logits = torch.cat([network.visual_logits(ids, way[place]) for place in places])
    loss = F.cross_entropy(logits.flatten(0, 1), end.flatten().repeat(steps))
    loss.backward()

    assert metrics(tmp_path)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    wanted = {name: (p - RATE * p.grad).float() for name, p in network.named_parameters()}
    torch.testing.assert_close(student(tmp_path), wanted, rtol=0, atol=1e-5)
    assert not torch.allclose(wanted["lm_head.weight"], start.lm_head.weight, atol=1e-4)


@pytest.mark.parametrize("teacher", ["garment_teacher", "video_teacher"])
def test_the_flows_codes_are_as_noisy_as_the_paths(teacher):
    """One codebook fills a sphere of few dimensions, and the other is sparse in many."""
    path = URSACheckpoint(ROOT / "python/trainer/demo" / teacher, CPU).path
    vectors, flow, random = path.vectors, flows.Flow(path), torch.Generator().manual_seed(0)
    noise, clean = torch.randint(len(vectors), (2, 1, 1, 1, 8000), generator=random)
    for time, signal in zip(path.times(8), flow.signals, strict=True):
        nearest = ((flow.noises[noise] + signal * vectors[clean]) @ vectors.T).argmax(-1)
        drawn = path.corrupt(clean, np.array([time]), NoiseKey(0, 0))
        ours, theirs = ((vectors[x] - vectors[clean]).square().sum(-1) for x in (nearest, drawn))
        assert float(ours.mean()) == pytest.approx(float(theirs.mean()), abs=0.08)


def test_the_flow_of_an_exact_denoiser_gives_its_data():
    """Two clips, of which one is three times as common. Independent draws would mix them."""
    path = URSACheckpoint(ROOT / "python/trainer/demo/garment_teacher", CPU).path
    random, codes = torch.Generator().manual_seed(0), len(path.vectors)
    clips, shares = torch.randint(codes, (2, 12), generator=random), torch.tensor([0.25, 0.75])
    distances = torch.cdist(path.vectors, path.vectors).square()
    betas = (path.beta(time) for time in path.times(flows.FLOW_STEPS))

    class Exact:
        def __call__(self, noisy, *_):
            chances = (-next(betas) * distances).log_softmax(-1)
            likelihoods = chances[clips, noisy.flatten(1)[:, None]].sum(-1)
            posterior = (likelihoods + shares.log()).softmax(-1)
            marginals = torch.einsum("bc,cnv->bnv", posterior, F.one_hot(clips, codes).float())
            return SimpleNamespace(cond=marginals.clamp(min=1e-30).log())

        def head(self, logits, operation, *arguments):
            return operation(logits, torch.eye(codes), *arguments)

    noise = torch.randint(codes, (500, 1, 3, 4), generator=random)
    samples = flows.Flow(path).run(Exact(), None, noise, None)[-1]
    drawn = (samples.flatten(1)[:, None] == clips).all(-1).float().mean(0)
    assert drawn.sum() == pytest.approx(1)
    assert drawn.tolist() == pytest.approx(shares.tolist(), abs=0.06)


def test_ranks_rounds_and_a_resume_change_nothing(paired, tmp_path):
    whole, split = tmp_path / "whole", tmp_path / "split"
    run(whole, paired)
    assert ["loss_aux" in line for line in metrics(whole)] == [False, False, True]
    # Half way down its own cosine, and then the schedule from its start.
    assert [line["student_lr"] for line in metrics(whole)] == pytest.approx([0.01, 0.005, 0.01])

    rounds = {"distill.batch_size_per_gpu": 1, "training.gradient_accumulation_steps": 2}
    run(split, paired | {"training.max_train_steps": 1})
    Ranks(arguments(split, paired | rounds), 2).succeed()
    torch.testing.assert_close(student(split), student(whole), rtol=0, atol=2e-5)
    losses = ([line["loss"] for line in metrics(folder)] for folder in (split, whole))
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-6)


def test_pairing_needs_a_target_but_not_its_pool(paired, tmp_path):
    with pytest.raises(UserError, match=r"pairing_steps applies only with distill\.target_samples"):
        run(tmp_path, {"distill.pairing_steps": 1})
    run(tmp_path, paired | {"training.max_train_steps": 1})
    (tmp_path / "pool.parquet").unlink()
    run(tmp_path, paired)
    assert (len(metrics(tmp_path)), (tmp_path / "pool.parquet").exists()) == (3, False)


@pytest.mark.parametrize("lora", [0, 4])
def test_saved_weights_have_the_temperature_in_their_head(lora, tmp_path):
    scored = {"evaluation": f"{{every: 3, data: {PROMPTS}, max_prompts: 4, teacher_steps: 2}}"}
    warm, cold = tmp_path / "warm", tmp_path / "cold"
    run(warm, {"distill.lora_rank": lora})
    run(cold, scored | {"distill.lora_rank": lora, "distill.student_temperature": 0.25})
    wanted = student(warm)
    assert_identical(student(cold), wanted | {"lm_head.weight": 4 * wanted["lm_head.weight"]})
    # One score is of the network in training, and the other of the saved weights.
    saved = json.loads((cold / "eval.json").read_text())["frechet"]["student_1_step"]
    assert metrics(cold)[-1]["eval/frechet"] == pytest.approx(saved)
    with pytest.raises(UserError, match=r"student_temperature was 1\.0 and is now 0\.25"):
        run(warm, {"distill.lora_rank": lora, "distill.student_temperature": 0.25})


def test_a_student_is_sampled_at_temperature_1_until_pairing_is_over(paired, tmp_path, command):
    """Colder, it would score worse than at its start, and the run would be stopped."""
    scored = {"evaluation": f"{{every: 1, data: {PROMPTS}, max_prompts: 4, patience: 0}}"}
    warm, cold = tmp_path / "warm", tmp_path / "cold"
    run(warm, paired | scored)
    for steps in (2, 3):
        changes = {"distill.student_temperature": 0.25, "training.max_train_steps": steps}
        run(cold, paired | scored | changes)
        saved = json.loads((cold / "eval.json").read_text())["frechet"]["student_1_step"]
        assert metrics(cold)[-1]["eval/frechet"] == pytest.approx(saved)
    pairs = zip(metrics(warm), metrics(cold), strict=True)
    assert [a["eval/frechet"] == b["eval/frechet"] for a, b in pairs] == [True, True, False]


@pytest.mark.parametrize("steps", [1, 2])
def test_plan_counts_the_work_of_the_fit_and_of_pairing(
    steps, paired, tmp_path, command, monkeypatch
):
    changes = paired | {"distill.student_steps": steps, "training.max_train_steps": 2}
    changes |= {"distill.target_kl_share": 0.5, "distill.pool_steps": 5}
    plan = json.loads(command("plan", *arguments(tmp_path, changes), "--gpus=1", "--json"))
    counted = []
    monkeypatch.setattr(Meter, "count", lambda _, flops=0, **__: counted.append(flops))
    run(tmp_path, changes)

    config = URSA.from_pretrained(TEACHER).config
    backbone, head = config.backbone_flops(8 + 1 + 12), config.head_flops(12)
    stages = {name: stage["flops"] for name, stage in plan["stages"].items()}
    assert stages["pool"] == 3 * 4 * (2 * backbone + head)
    assert stages["target"] == 4 * (5 * backbone + 4 * head)
    assert stages["pairing"] == 2 * 4 * ((8 + 3 * steps) * (backbone + head) + head)
    assert sum(counted) == stages["target"] + stages["pairing"]
