import pytest
import torch

from fusedloss import metric_jump
from tests.losses.reference import DEVICE


def problem(vocabulary, tokens=24):
    codebook = torch.nn.functional.normalize(torch.randn(vocabulary, 6), dim=1)
    codebook[0] = 0  # FSQ's grid has such a vector.
    codes, goals = torch.randint(vocabulary, (2, tokens))
    codes[:2] = goals[:2]
    return [part.to(DEVICE) for part in (codes, goals, codebook, torch.rand(tokens, 2))]


@pytest.mark.parametrize("vocabulary", [17, 256, 1000, 9001])
@pytest.mark.parametrize(("beta", "beta_step"), [(0.0, 2.0), (1.5, 0.7), (300.0, 0.5)])
def test_a_code_moves_when_and_where_its_numbers_say(
    vocabulary, beta, beta_step, backend, set_chunk_rows
):
    set_chunk_rows(7)
    codes, goals, codebook, uniform = problem(vocabulary)
    moved = metric_jump(
        codes, goals, codebook, uniform, beta=beta, beta_step=beta_step, backend=backend
    )

    distance = distances_to(goals, codebook)
    rates = (-beta * distance).softmax(1) * (distance.gather(1, codes[:, None]) - distance).relu()
    moves = uniform[:, 0] < 1 - (-beta_step * rates.sum(1)).exp()
    assert 0 < moves.sum() < len(moves)
    assert torch.equal(moved != codes, moves)
    shares = (rates / rates.sum(1, keepdim=True))[moves]
    own, up_to = (part.gather(1, moved[moves, None])[:, 0] for part in (shares, shares.cumsum(1)))
    point = 1 - uniform[moves, 1]
    assert ((own > 0) & (up_to - own - 1e-4 < point) & (point < up_to + 1e-4)).all()


def distances_to(goals, codebook):
    return (codebook.double()[goals, None] - codebook.double()).square().sum(-1)


@pytest.mark.parametrize("vocabulary", [17, 1000, 9001])
@pytest.mark.parametrize(("beta", "next_beta"), [(0.0, 0.4), (0.5, 1.0), (1.5, 40.0)])
def test_a_corrected_code_moves_with_the_chance_that_reaches_the_path(
    vocabulary, beta, next_beta, backend, set_chunk_rows
):
    set_chunk_rows(7)
    codes, goals, codebook, uniform = problem(vocabulary)
    distance = distances_to(goals, codebook)
    own = distance.gather(1, codes[:, None])
    rates = (-beta * distance).softmax(1) * (own - distance).relu()
    landing = (rates * distance).sum(1) / rates.sum(1)
    wanted = ((-next_beta * distance).softmax(1) * distance).sum(1)
    chance = ((own[:, 0] - wanted) / (own[:, 0] - landing)).nan_to_num(0).clamp(0, 1)
    assert 0 < (chance > 0).sum() < len(chance)

    step = {"beta": beta, "beta_step": next_beta - beta, "corrected": True, "backend": backend}
    for margin in (-1e-3, 1e-3):
        uniform[:, 0] = (chance + margin).clamp(0, 0.999).float()
        moved = metric_jump(codes, goals, codebook, uniform, **step)
        assert torch.equal(moved != codes, uniform[:, 0] < chance)


def test_a_corrected_jump_keeps_the_paths_mean_distance_where_eulers_lags(backend):
    tokens, beta, next_beta = 200, 0.4, 0.8
    _, goals, codebook, uniform = problem(200, tokens)
    goals = goals[-1:].repeat(tokens)
    distance = distances_to(goals[:1], codebook)[0]
    # Codes that lag, as after a change of goal. Evenly spread numbers leave little to chance.
    codes = (distance - 2.0).abs().argmin().repeat(tokens)
    uniform[:, 0] = (torch.arange(tokens) + 0.5) / tokens
    uniform[:, 1] = torch.arange(tokens) * 0.618034 % 1

    def reached(corrected):
        step = {"beta": beta, "beta_step": next_beta - beta, "corrected": corrected}
        return distance[
            metric_jump(codes, goals, codebook, uniform, **step, backend=backend)
        ].mean()

    wanted = (-next_beta * distance).softmax(0) @ distance
    assert float(reached(corrected=True) / wanted) == pytest.approx(1, abs=0.03)
    assert reached(corrected=False) / wanted > 1.15


@pytest.mark.parametrize("where", [0.0, 1 - 2**-24])
def test_the_extreme_numbers_still_move_nearer(where, backend):
    codes, goals, codebook, uniform = problem(700)
    uniform[:, 0], uniform[:, 1] = 0, where
    moved = metric_jump(codes, goals, codebook, uniform, beta=2, beta_step=1, backend=backend)
    before, after = ((codebook[x] - codebook[goals]).norm(dim=1) for x in (codes, moved))
    assert torch.equal(after < before, codes != goals)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"goals": torch.zeros(3).long()}, "goals"),
        ({"uniform": torch.zeros(24)}, r"uniform has shape \[24\]; expected \[24, 2\]"),
        ({"beta": -1.0}, "beta must be at least 0"),
        ({"beta_step": float("nan")}, "beta_step"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = dict(zip(("codes", "goals", "codebook", "uniform"), problem(17), strict=True))
    change = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in change.items()}
    with pytest.raises(ValueError, match=message):
        metric_jump(**{**given, "beta": 1.0, "beta_step": 1.0, **change})
