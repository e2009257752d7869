"""Against upstream's own numbers."""

import pytest
import torch
from torch.testing import assert_close

from tests.dpo.support import PAIRS
from tests.training.support import assert_identical
from tokenstream import Stream
from trainer.compute.draws import Draws
from trainer.models.sd3.family import add_noise, guide, training_levels
from trainer.models.sd3.folder import SD3Folder
from trainer.recipes.dpo.data import PairReader
from trainer.recipes.dpo.recipe import preference_scores


def test_the_batch(expected, model):
    reader = PairReader(SD3Folder(model).config, branches=2)
    stream = Stream(PAIRS, batch_size=4, column="img_win", objects=reader.columns, shuffle=False)
    (pairs,) = reader.read(stream, next(stream), 4)
    prompts = pairs.prompts.for_each_of(2, torch.device("cpu"))
    assert_identical(pairs.latents.float(), expected["batch.latents_clean"])
    for branch, prefix in enumerate(("", "negative_")):
        assert_identical(prompts.tokens[branch], expected[f"batch.{prefix}prompt_embeds"])
        assert_identical(prompts.pooled[branch], expected[f"batch.{prefix}pooled_prompt_embeds"])


def test_noise_levels_and_guidance(expected, model):
    levels = training_levels(SD3Folder(model).scheduler(), expected["flow.z"])
    sigmas, timesteps = (values.repeat_interleave(2) for values in levels)
    assert_identical((sigmas, timesteps), (expected["flow.sigmas"], expected["flow.timesteps"]))
    noisy = add_noise(expected["batch.latents_clean"], expected["flow.noise"], sigmas)
    assert_close(noisy, expected["flow.noisy_latents"], rtol=0, atol=1e-5)
    for role in ("policy", "ref"):
        guided = guide(expected[f"cfg.{role}_cond"], expected[f"cfg.{role}_uncond"], 4.0)
        assert_close(guided, expected[f"pred.{role}"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", ["beta100", "beta2000", "beta5000", "identical", "bf16"])
def test_loss_metrics_and_gradient(expected, case):
    reference = expected["pred.ref"]
    policy = reference if case == "identical" else expected["pred.policy"]
    if case == "bf16":
        policy, reference = policy.bfloat16().float(), reference.bfloat16().float()
    policy, beta = policy.clone().requires_grad_(), expected[f"{case}.beta"].item()
    target = expected["flow.noise"] - expected["batch.latents_clean"]
    scores = preference_scores(policy, reference, target, beta)
    names = ("loss", "implicit_acc", "reward_chosen", "reward_rejected", "reward_margin")
    ours = ("loss", "accuracy", "chosen", "rejected", "margins")
    for name, key in zip(names, ours, strict=True):
        mean = scores[key].mean()
        assert_close(mean, expected[f"{case}.{name}"], rtol=0, atol=1e-6 + 1e-7 * beta)
    scores["loss"].mean().backward()
    wanted = expected[f"{case}.grad"]
    assert_close(policy.grad, wanted, rtol=0, atol=1e-4 * wanted.abs().max())


def test_normal_draws_are_normal_and_belong_to_their_sample():
    draws = Draws(0, 3, range(8)).normal("noise", 50, 100)
    assert_identical(Draws(0, 3, range(5, 7)).normal("noise", 50, 100), draws[5:7])
    assert [draws.mean(), draws.std(), draws.pow(4).mean() / 3] == pytest.approx(
        [0, 1, 1], abs=0.03
    )
