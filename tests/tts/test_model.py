"""Attention, the processor's draws, the sampler and the texts."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.tts.support import CHECKPOINT, CPU, golden_network, settings_with
from trainer.errors import UserError
from trainer.models.omnivoice.inputs import (
    MARKERS,
    Processor,
    Sample,
    TextTokenizer,
    Utterance,
    collate,
    spoken_text,
)
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.sampler import (
    Prompt,
    Reference,
    Sampler,
    estimate_frames,
    reveal_counts,
)
from trainer.models.omnivoice.settings import ProcessorSettings, SamplerSettings
from trainer.recipes.tts.recipe import Footprint, starting_model

SIZES = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def random_samples(*sizes):
    draw = np.random.default_rng(0).integers
    return [Sample(draw(300, size=text).tolist(), draw(33, size=(8, n))) for text, n in sizes]


def logits_of(network, rows, kernel="sdpa", length=None):
    inputs = collate(rows, 0, length)
    with torch.no_grad():
        return network(OmniVoice.logits, inputs, kernel, inputs.document_ids >= 0)


def backbone(folder, kind, overrides=None, **changes):
    """A language model with a head, whose tokenizer has no markers and no pad token."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    content = json.loads((CHECKPOINT / "tokenizer.json").read_text(encoding="utf-8"))
    content["added_tokens"] = [t for t in content["added_tokens"] if t["content"] not in MARKERS]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    declared = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(declared))
    fresh = {"init_from_checkpoint": "null", "llm_name_or_path": folder}
    settings = settings_with(fresh | (overrides or {}))
    origin = starting_model(settings).origin
    return model.eval(), starting_model(settings).load(CPU), origin


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", ["sdpa", "eager", "flex_attention", "flex_in_small_blocks"])
def test_a_sample_is_the_same_alone_packed_or_padded_and_sees_what_follows(kernel):
    network, samples = golden_network()[0], random_samples((5, 140), (0, 9), (7, 1))
    alone = torch.cat([logits_of(network, [[sample]], kernel) for sample in samples])
    torch.testing.assert_close(logits_of(network, [samples], kernel, 170), alone)
    torch.testing.assert_close(logits_of(network, [[one] for one in samples], kernel), alone)

    samples[1].codes[:, -1] = (samples[1].codes[:, -1] + 1) % 32
    moved = (logits_of(network, [samples], kernel, 170) - alone).abs().amax((1, 2)) > 1e-4
    assert moved.tolist() == [False] * 145 + [True] * 9 + [False] * 8


@pytest.mark.parametrize(("kind", "ids"), [("qwen3", 400), ("llama", 345), ("gpt2", 342)])
def test_a_fresh_model_is_its_backbone_without_the_causal_mask(tmp_path, said, kind, ids):
    original, network, origin = backbone(tmp_path, kind, vocab_size=ids)
    tokenizer = origin.tokenizer.library
    assert tokenizer.convert_tokens_to_ids(MARKERS) == list(range(342, 349))
    assert tokenizer.pad_token == "<|im_end|>"
    table = network.model.llm.get_input_embeddings().weight
    assert len(table) == len(table.unique(dim=0)) == 349
    assert network.model.audio_heads.weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert "no place" not in said()

    text = list(range(5, 300, 20))
    everything = torch.ones(1, 1, len(text), len(text), dtype=torch.bool)
    wanted = original.base_model(torch.tensor([text]), attention_mask=everything)[0]
    inputs = collate([[Sample(text, np.zeros((8, 0), np.int64))]], 0)
    torch.testing.assert_close(network(OmniVoice.hidden, inputs, "sdpa"), wanted)


def test_backbones_that_would_attend_otherwise_are_refused(tmp_path):
    with pytest.raises(UserError, match="cannot be made to attend in both directions"):
        backbone(tmp_path / "recurrent", "mamba")
    network = backbone(tmp_path / "capped", "gemma2")[1]
    with pytest.raises(UserError, match="caps or biases"):
        logits_of(network, [random_samples((2, 2))])


def test_only_learnt_positions_limit_a_samples_length(tmp_path):
    learnt = backbone(tmp_path / "learnt", "gpt2", n_positions=16)[1]
    assert len(logits_of(learnt, [random_samples((6, 10), (6, 10))])) == 32
    with pytest.raises(UserError, match="17 tokens, but a gpt2 backbone has only 16 positions"):
        logits_of(learnt, [random_samples((6, 11))])
    rotary = backbone(tmp_path / "rotary", "llama", max_position_embeddings=16)[1]
    assert len(logits_of(rotary, [random_samples((6, 11))])) == 17


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("kind", "stream"), [("qwen3", torch.float32), ("gpt2", torch.bfloat16)])
def test_weights_in_bf16_keep_the_residual_stream_as_wide_as_their_norms_allow(
    tmp_path, kind, stream
):
    network = backbone(tmp_path, kind, {"mixed_precision": "bf16", "model.lora_rank": 2})[1]
    # As FSDP gathers it.
    network.model.audio_embeddings.bfloat16()
    inputs = collate([random_samples((3, 4))], 0)
    assert network(OmniVoice.hidden, inputs, "sdpa").dtype == stream
    network.model.audio_embeddings.float()
    assert network(OmniVoice.hidden, inputs, "sdpa").dtype == stream


def test_a_damaged_checkpoint_is_named(tmp_path):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "checkpoint")
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('vocab_size": 33', 'vocab_size": 34'))
    with pytest.raises(UserError, match=r"audio_embeddings.weight is \[264, 32\] in the weights"):
        golden_network({"init_from_checkpoint": folder})
    with pytest.raises(UserError, match="give it as init_from_checkpoint"):
        golden_network({"init_from_checkpoint": "null", "llm_name_or_path": CHECKPOINT})


def test_the_processor_draws_at_the_stated_rates():
    tokenizer = TextTokenizer(CHECKPOINT)
    processor = Processor(ProcessorSettings(), tokenizer, 32)
    utterance = Utterance(100, "plain", "de", "male", "PIN1")
    drawn = processor.conditions([utterance] * 4000, 0, range(4000))
    kept = [conditions for conditions in drawn if conditions.text_ids]
    texts = tokenizer.library.batch_decode([conditions.text_ids for conditions in kept])
    assert len(kept) / 4000 == pytest.approx(0.9, abs=0.02)
    for part, rate in ((">de<", 0.8), (">male<", 1), (">PIN1<", 0.3), (">plain<", 0.7)):
        assert np.mean([part in text for text in texts]) == pytest.approx(rate, abs=0.025)
    prompts = np.array([conditions.prompt_frames for conditions in kept])
    assert prompts.max() == 29
    assert np.mean(prompts == 0) == pytest.approx(0.5 + 0.5 / 30, abs=0.025)
    assert not any(conditions.prompt_frames for conditions in drawn if not conditions.text_ids)
    assert np.mean([conditions.mask_ratio for conditions in drawn]) == pytest.approx(0.5, abs=0.02)

    codes = np.random.default_rng(0).integers(32, size=(8, 100))
    for conditions in drawn[:50]:
        sample = processor.sample(conditions, codes)
        masked = sample.codes == 32
        assert np.array_equal(np.where(masked, sample.labels, sample.codes), codes)
        assert np.array_equal(masked, sample.labels != -100)
        prompt, rest = np.split(masked, [conditions.prompt_frames], axis=1)
        assert not prompt.any()
        assert rest.mean() == pytest.approx(conditions.mask_ratio, abs=0.08)

    noisy = dataclasses.replace(utterance, clean_start=40)
    for conditions in processor.conditions([noisy] * 100, 0, range(100)):
        assert (conditions.text_ids[0], conditions.prompt_frames) == (342, 40)


def test_every_cell_is_revealed_once():
    assert reveal_counts(56, 4, 1.0) == [14] * 4
    assert reveal_counts(3, 6, 0.1) == [1, 1, 1, 0, 0, 0]
    assert reveal_counts(100, 2, 0.1) == [10, 90]


def test_sampling_is_keyed_and_stays_among_the_likeliest_codes():
    network, origin = golden_network()
    settings = SamplerSettings(num_step=1, guidance_scale=0, class_temperature=100)
    sampler, prompt = Sampler(network, origin.tokenizer, settings), Prompt("Rain.", 30)
    first, second = sampler([prompt, prompt], seed=1)
    assert np.array_equal(sampler([prompt], seed=1, first=1)[0], second)
    assert not np.array_equal(first, second)
    masked = Sample(sampler.prefix(prompt).text_ids, np.full((8, 30), 32))
    order = logits_of(network, [[masked]])[-30:, :, :32].argsort(descending=True).numpy()
    assert set((order == first.T[..., None]).argmax(-1).flat) == {0, 1, 2, 3}


def test_texts_are_tidied_for_sampling():
    assert spoken_text(" two\t （2）\r\n. ", " one ") == "one two (2)."
    assert spoken_text("山 上 a b 雪", None) == "山上a b雪"
    tokenizer = TextTokenizer(CHECKPOINT)
    pieces = tokenizer.library(["<|text_start|>Oh ", "[laughter]", " that<|text_end|>"]).input_ids
    assert tokenizer.encode_with_tags_apart("Oh [laughter] that") == [i for p in pieces for i in p]


def test_a_length_is_scaled_from_the_reference():
    reference = Reference("abcde", np.zeros((8, 50)))
    assert estimate_frames("山 7, ab", reference) == 94
    assert estimate_frames("a", reference) == int(50 * 0.2 ** (1 / 3))


@pytest.mark.parametrize(("precision", "itemsize"), [("no", 4), ("bf16", 2)])
def test_the_planned_activations_cover_what_a_pass_keeps(precision, itemsize):
    network, kept = golden_network({"mixed_precision": precision})[0], {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        hidden = network(OmniVoice.hidden, collate([random_samples(*[(10, 90)] * 10)], 0), "sdpa")
    planned = Footprint(network).activation_bytes(hidden.shape[1], itemsize, checkpointing=False)
    assert 1 <= planned / sum(kept.values()) < 1.4
