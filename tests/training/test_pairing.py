"""A student's first updates, and the temperature in its head."""

import copy
import json

import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional as F

from tests.training.ranks import Ranks
from tests.training.reference import C, draw
from tests.training.support import (
    PROMPTS,
    TEACHER,
    arguments,
    assert_identical,
    metrics,
    run,
    student,
)
from trainer.compute.draws import Draws
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint

RATE, PULL = 0.3, 0.7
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
        "distill.pairing_pull": PULL,
    }


@pytest.mark.parametrize(("steps", "seed", "trained"), [(1, 42, 0), (2, 3, 1)])
def test_an_update_is_the_plain_formula(steps, seed, trained, paired, tmp_path):
    changes = {"distill.student_steps": steps, "training.seed": seed, "distill.grad_clip": 0}
    changes |= {"optimizer_student": PLAIN_SGD, "distill.pairing_lr": RATE}
    changes |= {"optimizer_student.params.eps": "null", "training.max_train_steps": 1}
    run(tmp_path, paired | changes)

    teacher, draws = URSACheckpoint(TEACHER, torch.device("cpu")), Draws(seed, 0, range(4))
    assert int(draws.uniform("trained step")[0] * steps) == trained
    start = URSA.from_pretrained(tmp_path / "target/checkpoints/final")
    network = copy.deepcopy(start).double().requires_grad_()
    grids = torch.tensor(pq.read_table(tmp_path / "pool.parquet")["codes"].to_pylist())
    noise = draws.integers("start", 64, 2, 2, 3)
    if trained:
        grids, t = grids[draws.uniform("rows", 3)[0].argsort()], teacher.path.shifted(0.5)
        distance = torch.cdist(teacher.path.vectors, teacher.path.vectors).double().square()
        nearness = -C * t / (1 - t) * distance[grids[[0, 1, 2, 0]]]
        noise = draw(nearness, draws.key("pairing noise")).view_as(noise)
    logits = network.visual_logits(teacher.tokenizer.encode(["a fox"] * 4, 8), noise)
    misfits = torch.stack([torch.stack([F.cross_entropy(z, g) for z in logits]) for g in grids])
    paired_loss = misfits.amin(1).mean() + PULL * misfits.amin(0).mean()
    loss = misfits[[0, 1, 2, 0], range(4)].mean() if trained else paired_loss
    loss.backward()

    assert metrics(tmp_path)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    wanted = {name: (p - RATE * p.grad).float() for name, p in network.named_parameters()}
    torch.testing.assert_close(student(tmp_path), wanted, rtol=0, atol=1e-5)
    assert not torch.allclose(wanted["lm_head.weight"], start.lm_head.weight, atol=1e-4)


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


def test_pairing_needs_the_pool(paired, tmp_path):
    with pytest.raises(UserError, match=r"pairing_steps applies only with distill\.target_samples"):
        run(tmp_path, {"distill.pairing_steps": 1})
    run(tmp_path, paired | {"training.max_train_steps": 1})
    drawn = (tmp_path / "pool.parquet").read_bytes()
    (tmp_path / "pool.parquet").unlink()
    run(tmp_path, paired)
    assert (tmp_path / "pool.parquet").read_bytes() == drawn


def test_collapse_is_measured_from_the_first_update_after_pairing(
    paired, tmp_path, monkeypatch, said
):
    entropies = iter(torch.tensor([1.0, 1.0, 5.0, 2.0]))
    monkeypatch.setattr(
        "trainer.recipes.ursa.distill.recipe.code_entropy", lambda *_: next(entropies)
    )
    run(tmp_path, paired | {"training.max_train_steps": 4, "distill.collapse_warn_frac": 0.5})
    assert "The entropy of its codes is 2, down from 5" in said()


def test_pairing_warns_if_it_has_no_noises_to_choose_from(paired, tmp_path, caplog):
    run(tmp_path, paired | {"distill.batch_size_per_gpu": 1, "training.max_train_steps": 1})
    assert "Pairing has one noise to choose from" in caplog.text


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


def test_plan_counts_pairing_in_place_of_its_steps(paired, tmp_path, command):
    changes = paired | {"distill.target_samples": 4}
    plan = json.loads(command("plan", *arguments(tmp_path, changes), "--gpus=1", "--json"))
    config = URSA.from_pretrained(TEACHER).config
    # Four noises are scored on four grids and sampled, and four pairs of each kind are learnt.
    step = 4 * 3 * config.backbone_flops(8 + 1 + 12) + (16 + 4 + 8 * 3) * config.head_flops(12)
    stages = {name: stage["flops"] for name, stage in plan["stages"].items()}
    assert stages["pairing"] == 2 * step
    assert stages["bridge"] == plan["flops_per_step"]
