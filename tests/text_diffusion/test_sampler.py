"""The canvas sampler."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.text_diffusion import reference
from tests.text_diffusion.support import in_transformers, placed
from trainer.compute.draws import Draws
from trainer.models.diffusion_gemma import sampler
from trainer.models.diffusion_gemma.sampler import Sampler
from trainer.models.diffusion_gemma.settings import SamplerSettings

PROMPTS = [[2, 30, 31], list(range(40, 52)), [2, 9, 8, 7, 6]]


@pytest.fixture(scope="module")
def make_sampler(base):
    network, settings, _ = placed(base, {"text_diffusion.canvases": 3})

    def make(stop_ids=(), **options):
        return Sampler(network, SamplerSettings(**options), settings.text_diffusion, stop_ids)

    return make


def test_each_call_is_what_transformers_would_compute(make_sampler, model, monkeypatch):
    """Later canvases follow prompts of different lengths, and tempered logits are fed back."""
    sample, calls, predict = make_sampler(steps=4), [], sampler.predict
    ours, denoise = sample.network.model, sample.network.model.denoise
    monkeypatch.setattr(ours, "denoise", lambda *given: calls.append(given[:1]) or denoise(*given))

    def watched(*arguments):
        calls[-1] += (prediction := predict(*arguments),)
        return prediction

    monkeypatch.setattr(sampler, "predict", watched)
    generations, theirs = sample(PROMPTS, seed=0), in_transformers(model).requires_grad_(False)
    assert len(calls) == 3 * 3
    for row, (prompt, generation) in enumerate(zip(PROMPTS, generations, strict=True)):
        encoded, logits = reference.Encoded(theirs, prompt, generation.ids, sample.lengths), None
        for number, (canvas, prediction) in enumerate(calls):
            logits = encoded.decode(number // 3, canvas[row], logits if number % 3 else None) / 0.7
            entropy = torch.distributions.Categorical(logits=logits).entropy()
            torch.testing.assert_close(prediction.entropy[row], entropy, rtol=0, atol=1e-4)


def test_candidates_follow_the_tempered_capped_logits(monkeypatch):
    monkeypatch.setattr(sampler, "CHUNK_LOGITS", 4 * 333)
    table = torch.tensor([[9.0], [5.0], [-90.0], [7.0]])
    uniform = torch.arange(1000)[None] / 1000
    tokens, _, belief = sampler.predict(torch.ones(1, 1000, 1), table, 10.0, 0.7, uniform)
    chances = (10 * torch.tanh(table[:, 0] / 10) / 0.7).softmax(0)
    torch.testing.assert_close(torch.bincount(tokens[0]) / 1000, chances, rtol=0, atol=0.002)
    torch.testing.assert_close(belief[0, -1], chances @ table)


@pytest.mark.parametrize("agrees", [False, True])
@pytest.mark.parametrize(("now", "then"), [(0.9, 0.6), (0.5, 0.4), (0.7, 1e-6)])
def test_moves_follow_the_posterior(now, then, agrees):
    vocabulary, slots = 5, 20_000
    canvas, candidates = torch.zeros(1, slots).long(), torch.full((1, slots), int(not agrees))
    draws = Draws(0, 0, range(1))
    moved = sampler.move(canvas, candidates, now, np.array([then]), vocabulary, draws, 0)
    keep, fresh, take = reference.action_chances(now, then, agrees, vocabulary)
    wanted = fresh / vocabulary + torch.tensor([keep, take, 0, 0, 0])
    got = torch.bincount(moved[0], minlength=vocabulary) / slots
    torch.testing.assert_close(got, wanted, rtol=0, atol=0.01)


def test_a_response_does_not_depend_on_its_batch(make_sampler):
    sample = make_sampler(range(0, 304, 6), steps=8, temperature=0.2, entropy_threshold=1.5)
    together = sample(PROMPTS * 2, seed=3)
    assert together == [sample([prompt], 3, row)[0] for row, prompt in enumerate(PROMPTS * 2)]
    assert len({generation.canvases for generation in together}) > 1
    assert len({g.denoising_steps / g.canvases for g in together}) > 1
    assert together != sample(PROMPTS * 2, seed=4)


def test_a_sure_canvas_takes_one_more_call(make_sampler):
    def steps(**options):
        return make_sampler(steps=6, **options)(PROMPTS[:1], 0)[0].denoising_steps

    assert steps(entropy_threshold=100) == 3 * 2
    assert steps(entropy_threshold=0) == 3 * 5
    assert steps(entropy_threshold=100, early_stopping=False) == 3 * 5


def test_a_stop_token_ends_the_response(make_sampler):
    endless = make_sampler(steps=3)
    [whole] = endless(PROMPTS[:1], 0)
    end = next(slot for slot in range(4, 8) if whole.ids[slot] not in whole.ids[:slot])
    [stopped] = dataclasses.replace(endless, stop_ids={whole.ids[end]})(PROMPTS[:1], 0)
    assert (len(whole.ids), whole.canvases) == (12, 3)
    assert (stopped.ids, stopped.canvases, stopped.denoising_steps) == (whole.ids[:end], 2, 4)
