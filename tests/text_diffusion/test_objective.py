"""Canvases, corruption and losses, against transformers' classes with whole logits."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedloss import _chunks
from tests.text_diffusion import reference
from tests.text_diffusion.support import in_transformers, placed
from tests.training.support import load
from trainer.compute.draws import Draws
from trainer.models.diffusion_gemma import sampler
from trainer.models.diffusion_gemma.text import Example
from trainer.recipes.text_diffusion.recipe import IGNORED, losses, make_inputs

EOS, VOCABULARY = 1, 280
FULL = {"text_diffusion.lora_rank": 0}
# A short prompt, one that fills its length; a response that needs fill, and ones that need none.
EXAMPLES = [
    Example(list(range(10, 10 + prompt)), list(range(100, 100 + response)))
    for prompt, response in [(3, 5), (16, 8), (9, 2), (16, 4), (12, 7), (1, 6)]
]


def inputs_of(examples, objective, step=0):
    return make_inputs(examples, Draws(0, step, range(len(examples))), objective, EOS, VOCABULARY)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"training.activation_checkpointing": True},
        {"text_diffusion.stop_gradient_from_denoiser_to_encoder": True},
    ],
    ids=str,
)
def test_losses_and_gradients_equal_transformers(changes, base, model, monkeypatch):
    monkeypatch.setattr(sampler, "CHUNK_LOGITS", 5 * VOCABULARY)
    network, settings, _ = placed(base, FULL | changes)
    objective, theirs = settings.text_diffusion, in_transformers(model)
    inputs = inputs_of(EXAMPLES, objective)
    offsets = inputs.starts - torch.tensor([len(example.prompt) for example in EXAMPLES])
    assert set(offsets.tolist()) == {0, 4}
    assert set(inputs.is_self_conditioned.tolist()) == {False, True}

    got = torch.stack(network(losses, inputs, objective, "auto", True))
    wanted = reference.losses(theirs, EXAMPLES, inputs, objective)
    torch.testing.assert_close(got, wanted)
    for pair in (got, wanted):
        (pair[0] + 0.5 * pair[1]).backward()
    gradients = {name: weight.grad for name, weight in network.trained().items()}
    their_gradients = {name: p.grad for name, p in theirs.model.decoder.named_parameters()}
    torch.testing.assert_close(gradients, their_gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("canvas", [0, 1, 2])
def test_no_canvas_sees_its_own_or_a_later_clean_answer(canvas, base):
    model = placed(base)[0].model
    prompts, size = torch.tensor([3, 9]), 4
    lengths, starts = prompts + 3 * size, prompts + canvas * size
    ids = torch.randint(5, VOCABULARY, (2, 21), generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def denoised(ids):
        _, context = model.encode(ids, lengths)
        return model.denoise(torch.full((2, size), 7), model.no_belief(), context, starts)

    unchanged = denoised(ids)
    for slot in range(ids.shape[1]):
        changed = denoised(ids.index_fill(1, torch.tensor(slot), 4))
        is_seen = (changed - unchanged).abs().amax((1, 2)) > 1e-5
        assert is_seen.tolist() == (slot < starts).tolist()


def test_canvases_are_filled_with_eos_and_a_padded_prompt_does_not_predict_its_response(base):
    changes = {"text_diffusion.prompt_length": 3, "text_diffusion.canvas_length": 2}
    objective = load("unused", changes, base)[1].text_diffusion
    inputs = inputs_of([Example([2, 9], [20, 21, 22]), Example([2, 8, 9], [30, 31])], objective)
    assert inputs.ids.tolist() == [[2, 9, 20, 21, 22, EOS], [2, 8, 9, 30, 31, 0]]
    assert inputs.next_ids.tolist() == [
        [9, IGNORED, 21, 22, EOS, IGNORED],
        [8, 9, 30, 31, IGNORED, IGNORED],
    ]


def test_corruption_is_uniform_in_time_canvas_and_token(base):
    changes = {"text_diffusion.canvas_length": 64, "text_diffusion.self_conditioning": 0.25}
    objective = load("unused", changes, base)[1].text_diffusion
    inputs = inputs_of([Example([2], [VOCABULARY] * 130)] * 3000, objective)
    assert (torch.bincount(inputs.starts)[[1, 65, 129]] / 3000).tolist() == pytest.approx(
        [1 / 3] * 3, abs=0.03
    )
    assert inputs.is_self_conditioned.float().mean() == pytest.approx(0.25, abs=0.03)
    noisy = inputs.noisy[inputs.starts < 129]
    rates = (noisy != VOCABULARY).float().mean(1)
    assert [rates.mean(), rates.std()] == pytest.approx([0.5, math.sqrt(1 / 12)], abs=0.02)
    counts = torch.bincount(noisy.flatten())[:VOCABULARY].float()
    assert 0.7 < counts.min() / counts.mean() < counts.max() / counts.mean() < 1.3


def test_logits_are_never_whole(base, monkeypatch):
    network, settings, _ = placed(base, FULL)
    vocabulary, rows = len(network.model.table), set()
    monkeypatch.setattr(sampler, "CHUNK_LOGITS", 8 * vocabulary)
    monkeypatch.setattr(_chunks, "_CPU_WORKSPACE_BYTES", 8 * 4 * vocabulary)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                rows.add(result.numel() // vocabulary)
            return result

    inputs = inputs_of(EXAMPLES, settings.text_diffusion)
    with Watch():
        sum(network(losses, inputs, settings.text_diffusion, "auto", True)).backward()
    transposed_table = network.model.table.shape[1]
    assert max(rows - {transposed_table}) == 8


def test_the_adapter_is_upstreams(base):
    trained = placed(base)[0].trained()

    def modules(matrix):
        return {name.partition(".lora_")[0] for name in trained if f".lora_{matrix}." in name}

    mlp = ["gate_proj", "up_proj", "down_proj"]
    inner = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}" for x in mlp), "router.proj"]
    adapted = {f"layers.{index}.{name}" for index in (0, 1) for name in inner}
    adapted |= {f"self_conditioning.{name}" for name in mlp}
    adapted.remove("layers.1.self_attn.v_proj")
    assert modules("B") == adapted
    assert modules("A") == {name for name in adapted if not name.endswith(("up_proj", "v_proj"))}
    assert len(trained) == len(modules("A")) + len(modules("B"))
    for name, weight in trained.items():
        bound = math.sqrt(6 / weight.shape[1]) if ".lora_A." in name else 0
        assert 0.9 * bound <= -weight.min() <= bound and 0.9 * bound <= weight.max() <= bound
