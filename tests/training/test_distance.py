"""The distance between two samplers, and a student's place on its teacher's ladder."""

import itertools
import json
import math
from statistics import fmean

import pytest
import torch
from benchmarks.distillation import sabotage

from tests.training.support import PROMPTS, TEACHER
from trainer.models.ursa.scoring.distance import Distance, features_of
from trainer.models.ursa.scoring.ladder import Ladder, rungs
from trainer.models.ursa.transformer import _Backbone

PARTS = ("mean", "cells", "texture", "flicker")


def gaussians(seed, prompts, samples, shift=0.0, parts=PARTS):
    """Features with a mean of their own for each prompt, and `shift` added to some parts."""
    means = 3 * torch.randn(prompts, 1, 4, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed + 1)
    return {
        name: (means + torch.randn(prompts, samples, 4, generator=random)).flatten(0, 1)
        + shift * (name in parts)
        for name in PARTS
    }


@pytest.fixture(scope="module")
def photos():
    task = sabotage.Photos((9, 24, 32))
    torch.manual_seed(0)
    return sabotage.trial(task, task.draw(1, sabotage.PROMPTS, 4))


@pytest.mark.parametrize("name", sabotage.SABOTAGES)
def test_each_sabotage_is_seen_and_a_fresh_set_is_not(name, photos):
    value, error = photos[name]["distance"]
    assert (abs(value) > 3 * error) == (name != sabotage.FRESH)


@pytest.mark.slow
def test_the_same_holds_for_the_teacher_of_shapes():
    task = sabotage.Shapes()
    torch.manual_seed(0)
    found = sabotage.trial(task, task.draw(1, sabotage.PROMPTS, 4))
    unseen = [name for name, each in found.items() if each["distance"][0] < 3 * each["distance"][1]]
    assert unseen == [sabotage.FRESH]


@pytest.mark.parametrize("paired", [False, True])
def test_it_is_the_plain_formula(paired):
    ours, theirs = gaussians(1, 5, 3, 0.7), gaussians(2, 5, 3)

    def gaps(name, first, second, prompt, twins):
        pairs = itertools.product(range(3 * prompt, 3 * prompt + 3), repeat=2)
        return [math.dist(first[name][i], second[name][j]) for i, j in pairs if twins or i != j]

    def energy(name):
        span = sum(2 * fmean(gaps(name, ours, theirs, p, not paired)) for p in range(5))
        own = sum(fmean(gaps(name, s, s, p, False)) for s in (ours, theirs) for p in range(5))
        return 1 - own / span

    def shift(name):
        means = (ours[name] - theirs[name]).view(5, 3, 4).mean(1)
        common = fmean(float(a @ b) for a, b in itertools.permutations(means, 2))
        return common / fmean(
            g**2 for p in range(5) for g in gaps(name, ours, theirs, p, not paired)
        )

    wanted = {"layout": fmean(map(energy, PARTS[:2])), **{n: shift(n) for n in PARTS[2:]}}
    wanted["distance"] = fmean(wanted.values())
    found = Distance.between(ours, theirs, 5, paired).estimates()
    assert {name: each.value for name, each in found.items()} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("shift", [0.0, 0.5, 2.0])
def test_two_errors_cover_the_true_distance_19_times_in_20(shift):
    def estimate(seed, prompts):
        sets = gaussians(2 * seed, prompts, 2, shift), gaussians(2 * seed + 1, prompts, 2)
        return Distance.between(*sets, prompts).estimates()["distance"]

    truth = fmean(estimate(seed, 1000).value for seed in range(1000, 1010)) if shift else 0
    found = [estimate(seed, 32) for seed in range(400)]
    assert 0.91 < fmean(abs(value - truth) < 2 * error for value, error in found) < 0.99


@pytest.mark.parametrize(
    ("grid", "parts"),
    [((1, 4, 4), ["texture"]), ((2, 1, 5), ["flicker"]), ((1, 1, 1), []), ((2, 2, 2), PARTS[2:])],
)
def test_any_grid_has_a_distance(grid, parts):
    vectors = torch.eye(3)
    features = features_of(torch.zeros(6, *grid, dtype=torch.long), vectors)
    found = Distance.between(features, features, 3).estimates()
    assert found == dict.fromkeys(["distance", "layout", *parts], (0, 0))


def shifted(seed, shift, parts=PARTS):
    return Distance.between(gaussians(seed, 200, 4, shift, parts), gaussians(0, 200, 4), 200)


def ladder(parts=PARTS):
    """A teacher whose fault is 4 / steps, until it has none at 64."""
    return Ladder({n: shifted(n, 4 / n * (n < 64), parts) for n in [*rungs(64), 64]})


@pytest.mark.parametrize("steps", [2, 3, 6])
def test_the_teacher_at_some_steps_is_placed_at_those_steps(steps):
    found = ladder().equivalence(shifted(100, 4 / steps))
    assert found.steps == pytest.approx(steps, rel=0.15)
    assert steps / 1.5 < found.low < found.steps < found.high < steps * 1.5


def test_the_worst_score_decides():
    found = ladder().equivalence(shifted(100, 2.0, ["flicker"]))
    assert (found.score, round(found.steps)) == ("flicker", 2)


def test_a_score_that_tells_no_rungs_apart_counts_only_against_a_student_that_fails_it():
    blind = ladder(["texture"])
    assert blind.equivalence(shifted(100, 1.0, ["texture"])).steps == pytest.approx(4, rel=0.15)
    assert blind.equivalence(shifted(100, 1.0, ["flicker"]))[::3] == (1, "flicker")
    assert ladder([]).equivalence(shifted(100, 0.0)) is None


def test_on_a_flat_ladder_a_student_gets_the_fewest_steps_that_fit():
    perfect = shifted(0, 0.0)  # The reference itself, which is below 0 in every part.
    flat = Ladder({1: shifted(1, 2.0), 2: shifted(2, 1.0), 4: perfect, 8: perfect, 50: perfect})
    found = flat.equivalence(perfect)
    assert (found.steps, found.high) == pytest.approx((4, 50))


def test_too_few_prompts_give_no_errors_and_no_place():
    few = {n: Distance.between(gaussians(1, n, 2, 3.0), gaussians(2, n, 2), n) for n in (1, 2)}
    assert list(few[1].estimates()) == ["distance", "layout"]
    assert all(math.isnan(error) for each in few.values() for _, error in each.estimates().values())
    assert Ladder({1: few[2], 2: few[2]}).equivalence(few[2]) is None


def test_enough_steps_are_those_from_which_on_nothing_shows():
    faults = {1: 2.0, 2: 0.0, 4: 1.0, 8: 0.0, 10: 0.0}
    assert Ladder({n: shifted(n, fault) for n, fault in faults.items()}).enough_steps() == 8


def test_eval_gives_a_teachers_ladder_and_draws_it_once(tmp_path, command, monkeypatch):
    size = [
        f"distill.{pair}" for pair in ("num_frames=2", "height=4", "width=6", "teacher_steps=5")
    ]
    asked = ["eval", TEACHER, f"evaluation.data={PROMPTS}", *size, "--output", tmp_path]
    asked += ["evaluation.max_prompts=3", "distill.max_prompt_length=8"]
    rows, forward = [], _Backbone.forward
    monkeypatch.setattr(_Backbone, "forward", lambda *a: rows.append(len(a[1])) or forward(*a))
    command(*asked)
    rungs = json.loads((tmp_path / "eval.json").read_text())["ladder"]
    assert [rung["steps"] for rung in rungs] == [1, 2, 4, 5]
    # Six samples at each rung, and six for the reference.
    assert sum(rows) == 6 * sum(rung["passes"] for rung in [*rungs, rungs[-1]])
    rows.clear()
    command(*asked)
    assert not rows
