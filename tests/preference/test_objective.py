"""The loss and its gradient, against whole logits in fp64."""

import math

import pytest
import torch

from tests.preference.support import PAIRS, small
from tests.training.support import TEACHER, load, metrics, run
from trainer.compute.draws import Draws
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.transformer import _Backbone
from trainer.recipes.ursa.preference.recipe import Preferring
from trainer.recipes.ursa.tuning import Networks, Rows

DRAWS = Draws(0, 0, range(3))


@pytest.fixture
def inputs(monkeypatch):
    """The prompts and noisy codes of each pass."""
    seen, forward = [], _Backbone.forward
    monkeypatch.setattr(_Backbone, "forward", lambda *a: seen.append(a[1:3]) or forward(*a))
    return seen


def objective(tmp_path, backend="torch"):
    policy, generator = URSA.from_pretrained(TEACHER), torch.Generator().manual_seed(0)
    for weight in policy.requires_grad_().parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    networks = Networks(policy, URSA.from_pretrained(TEACHER), None)
    settings = load(tmp_path, {"training.loss_backend": backend}, small(tmp_path))[1]
    return Preferring(settings, URSACheckpoint(TEACHER, torch.device("cpu"))), networks


def three_pairs():
    grids = (torch.tensor([row[side] for row in PAIRS[:3]]) for side in ("codes_win", "codes_lose"))
    return Rows(
        torch.tensor([[25, 7, 11], [25, 7, 3], [4, 5, 6]]), [g.view(3, 2, 2, 3) for g in grids]
    )


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_loss_and_gradient_are_the_plain_formula(backend, tmp_path, inputs):
    if backend == "triton":
        pytest.importorskip("triton")
    (task, networks), pairs = objective(tmp_path, backend), three_pairs()
    winners, losers = pairs.codes
    scores = task.scores(networks, pairs, DRAWS)
    scores["loss"].mean().backward()

    policy, reference = (URSA.from_pretrained(TEACHER, dtype=torch.float64) for _ in range(2))
    policy.requires_grad_().load_state_dict(networks.policy.state_dict())
    noisy_winners, noisy_losers = inputs[0][1].chunk(2)

    def likelihood(network, noisy, clean):
        logs = network.visual_logits(pairs.prompt_ids, noisy).log_softmax(-1)
        return logs.gather(2, clean.view(3, -1, 1)).mean((1, 2))

    winner, loser = (
        likelihood(policy, *side) - likelihood(reference, *side)
        for side in ((noisy_winners, winners), (noisy_losers, losers))
    )
    margin = 3.0 * (winner - loser)
    preference = -margin.sigmoid().log()
    wanted = {
        "loss": preference - 0.5 * likelihood(policy, noisy_winners, winners),
        "preference_loss": preference,
        "accuracy": (winner > loser).double(),
        "margin": margin,
        "winner_drift": winner,
        "loser_drift": loser,
    }
    wanted["loss"].mean().backward()
    assert margin.abs().min() > 1e-3
    torch.testing.assert_close(scores, wanted, rtol=1e-4, atol=1e-5, check_dtype=False)
    got, expected = ([p.grad for p in n.parameters()] for n in (networks.policy, policy))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5, check_dtype=False)


def test_a_pair_shares_its_time_and_noise_and_the_next_has_others(tmp_path, inputs):
    prompt_ids, (winners, _), _ = three_pairs()
    same = winners[:1].repeat(3, 1, 1, 1)
    task, networks = objective(tmp_path)
    task.scores(networks, Rows(prompt_ids, [same, same]), DRAWS)
    (_, for_reference), (_, for_policy) = inputs
    assert for_reference.equal(for_policy) and for_policy[:3].equal(for_policy[3:])
    assert len(for_policy.unique(dim=0)) == 3


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_first_loss_is_ln_2(rank, precision, tmp_path):
    changes = {"preference.lora_rank": rank, "training.mixed_precision": precision}
    changes |= {"preference.denoising_weight": 0, "preference.beta": 5000}
    changes |= {"training.max_train_steps": 1, "evaluation.holdout": 0}
    run(tmp_path / "run", changes, small(tmp_path))
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(("dropout", "ids"), [(0, [25, 25, 25, 7, 11]), (1, [25] * 5)])
def test_both_sides_get_the_padded_prompt_or_neither(dropout, ids, tmp_path, inputs):
    changes = {"preference.prompt_dropout": dropout, "training.max_train_steps": 1}
    run(tmp_path / "run", changes | {"evaluation.holdout": 0}, small(tmp_path, PAIRS[:1]))
    assert [prompts.tolist() for prompts, _ in inputs] == [[ids] * 8] * 2
