"""Against upstream's outputs on a tiny random model."""

import pytest
import torch

from tests.tts.support import RECORD, golden_network, golden_samples
from trainer.data.planned_stream import group_by_length, pack
from trainer.models.omnivoice.inputs import Inputs, Processor, Sample, Utterance, collate
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.sampler import Prompt, Reference, Sampler
from trainer.models.omnivoice.settings import ProcessorSettings, SamplerSettings


def inputs_of(expected, case):
    names = ("input_ids", "labels", "audio_mask", "position_ids")
    documents = expected.get(f"{case}.document_ids")
    if documents is None:
        documents = expected[f"{case}.attention_mask"][:, 0, 0].int() - 1
    return Inputs(*(expected[f"{case}.{name}"] for name in names), documents)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", ["sdpa", "eager", "flex_attention"])
@pytest.mark.parametrize("case", ["padded", "packed"])
@torch.no_grad()
def test_logits(expected, case, kernel):
    inputs, (network, _) = inputs_of(expected, case), golden_network()
    real = inputs.document_ids >= 0
    wanted = expected[f"{case}.logits"].transpose(1, 2)[real]
    logits = network(OmniVoice.logits, inputs, kernel, real)
    torch.testing.assert_close(logits, wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("case", ["padded", "packed", "empty_codebook"])
def test_loss_and_gradients(expected, case, kernel):
    network, _ = golden_network({"training.activation_checkpointing": True})
    loss = network(OmniVoice.loss, inputs_of(expected, case), kernel, None, "auto")
    loss.backward()
    torch.testing.assert_close(loss, expected[f"{case}.loss"], rtol=0, atol=1e-5)
    names = [key.split(".grad.")[1] for key in expected if key.startswith(f"{case}.grad.")]
    assert "audio_heads.weight" in names
    for name in names:
        gradient = network.model.get_parameter(name).grad
        torch.testing.assert_close(gradient, expected[f"{case}.grad.{name}"], rtol=0, atol=2e-6)


@pytest.mark.parametrize("case", ["padded", "packed"])
def test_collation(expected, case):
    wanted, rows = inputs_of(expected, case), []
    for row, documents in enumerate(wanted.document_ids):
        rows.append([])
        for document in range(documents.max() + 1):
            audio = (documents == document) & wanted.audio_mask[row]
            text_ids = wanted.input_ids[row, 0, (documents == document) & ~audio].tolist()
            grids = (part[row][:, audio].numpy() for part in (wanted.input_ids, wanted.labels))
            rows[-1].append(Sample(text_ids, *grids))
    made = collate(rows, pad_id=341, length=112 if case == "packed" else None)
    torch.testing.assert_close(vars(made), vars(wanted))


def test_processor(expected):
    tokenizer = golden_network()[1].tokenizer
    processor = Processor(ProcessorSettings(**RECORD["processor_settings"]), tokenizer, 32)
    for name, (label, codes) in golden_samples().items():
        [conditions] = processor.conditions([Utterance.from_label(label, codes.shape[1])], 0, [0])
        assert len(conditions) == RECORD["lengths"][name]
        made = collate([[processor.sample(conditions, codes)]], tokenizer.pad_id)
        for part in ("input_ids", "labels", "audio_mask"):
            assert getattr(made, part)[0].tolist() == expected[f"processor.{name}.{part}"].tolist()


def test_batchers():
    names, lengths = zip(*RECORD["lengths"].items(), strict=True)
    packing, grouping = RECORD["packing"], RECORD["length_grouped"]
    packs = pack(lengths, packing["batch_tokens"])
    groups = group_by_length(
        lengths,
        grouping["batch_tokens"],
        shortest=grouping["min_sample_tokens"],
        longest=grouping["max_sample_tokens"],
        most_samples=grouping["max_batch_size"],
    )
    for made, wanted in ((packs, packing), (groups, grouping)):
        assert [[names[sample] for sample in batch] for batch in made.members] == wanted["batches"]
    assert (packs.dropped, groups.dropped) == ([], [10])


def test_sampler(expected):
    case, (network, origin) = dict(RECORD["sampler"]), golden_network()
    reference = Reference(case.pop("ref_text"), golden_samples()[case.pop("ref_id")][1])
    prompt = Prompt(*map(case.pop, ("text", "frames", "language", "instruct")), reference)
    sampler = Sampler(network, origin.tokenizer, SamplerSettings(**case))
    prefix = collate([[sampler.prefix(prompt)]], 0)
    assert prefix.input_ids.equal(expected["sampler.input_ids"][..., : -prompt.frames])
    assert prefix.audio_mask.equal(expected["sampler.audio_mask"][:, : -prompt.frames])
    # Beside another prompt, which must make no difference.
    _, codes = sampler([Prompt("Rain.", 3), prompt], seed=0)
    assert codes.tolist() == expected["sampler.tokens"].tolist()
