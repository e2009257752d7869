import random
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fusedloss import codebook_cross_entropy, cross_entropy
from tests.losses import reference
from tests.losses.reference import (
    DEVICE,
    VOCABULARIES,
    assert_near,
    check,
    network,
    randn,
    random_labels,
    tensor,
)

GOLDEN = Path(__file__).parents[1] / "data" / "codebook-tts" / "loss.safetensors"


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_matches_fp64(backend, vocabulary):
    inputs = network("", (3,), vocabulary) | {"labels": tensor([0, -100, vocabulary - 1])}
    check(cross_entropy, inputs, backend)
    check(cross_entropy, inputs | {"label_smoothing": 0.1, "softcap": 30.0}, backend)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_options_matches_fp64(backend, set_chunk_rows, seed):
    draw = random.Random(seed)
    set_chunk_rows(draw.randint(1, 5))
    tokens = draw.choice([(7,), (2, 3), (3, 2)])
    vocabulary = draw.choice([2, 33, 2048, 2049])
    ignore_index = draw.choice([-100, -1, 0])
    labels = random_labels(vocabulary, *tokens, ignored=draw.choice([0.0, 0.4]))
    inputs = network("", tokens, vocabulary) | {
        "labels": labels.masked_fill(labels == -100, ignore_index),
        "ignore_index": ignore_index,
        "label_smoothing": draw.choice([0.0, 0.1, 1.0]),
        "softcap": draw.choice([None, 2.0, 1000.0]),
        "reduction": ["mean", "sum", "none"][seed % 3],
    }
    if seed % 2:
        inputs["token_weight"] = randn(*draw.choice([tokens, (*tokens[:-1], 1)])).abs()
    upstream = randn(*tokens) if inputs["reduction"] == "none" else -0.3
    check(cross_entropy, inputs, backend, upstream=upstream)


def test_per_token_losses_take_a_stride_0_gradient(backend):
    inputs = network("", (2, 3), 33) | {"labels": random_labels(33, 2, 3, ignored=0.3)}
    weight = inputs["weight"].requires_grad_()
    per_token = cross_entropy(**inputs, reduction="none", backend=backend)
    total = cross_entropy(**inputs, reduction="sum", backend=backend)
    torch.testing.assert_close(
        torch.autograd.grad(per_token, weight, tensor(1.0).expand(2, 3)),
        torch.autograd.grad(total, weight),
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", ["hidden", "weight"])
def test_a_frozen_part_gets_no_gradient(backend, frozen, reduction):
    inputs = network("", (3,), 33) | {"labels": random_labels(33, 3), "reduction": reduction}
    check(cross_entropy, inputs, backend, frozen=[frozen])


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_very_large_logits(backend, softcap):
    inputs = network("", (4,), 1025) | {"labels": random_labels(1025, 4), "softcap": softcap}
    inputs["hidden"] = (inputs["hidden"] * 1000).round()
    inputs["weight"] = (inputs["weight"] * 64).round() / 64  # The matmul is then exact.
    # A saturated cap leaves tiny gradients, of which 1 − tanh² keeps few digits.
    check(cross_entropy, inputs, backend, tolerance=1e-3 if softcap else 3e-5)


def test_codes_with_a_logit_of_minus_infinity(backend):
    inputs = network("", (3,), 4200) | {"labels": tensor([2100, 3000, 4199])}
    inputs["hidden"][:, 0], inputs["weight"][:2100, 0] = 1.0, -torch.inf
    check(cross_entropy, inputs, backend, frozen=["hidden"])


def test_ignored_tokens_are_never_read(backend):
    hidden, weight = network("", (3,), 17).values()
    hidden[1] = torch.nan
    loss = cross_entropy(hidden, weight.requires_grad_(), tensor([1, -100, 2]), backend=backend)
    loss.backward()
    assert loss.isfinite()
    assert weight.grad.isfinite().all()


def test_nothing_labelled_gives_zero_with_zero_gradients(backend):
    inputs = network("", (2, 3), 18)
    check(cross_entropy, inputs | {"labels": random_labels(9, 2, 3, ignored=1)}, backend)
    inputs |= {"labels": random_labels(9, 2, 2, 3, ignored=1), "codebook_weights": [2, 1]}
    check(codebook_cross_entropy, inputs, backend)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_narrow_labels(dtype):
    inputs, labels = network("", (3,), 300), tensor([0, 156, 255])  # uint8 has 156 for −100.
    assert cross_entropy(**inputs, labels=labels.to(dtype)) == cross_entropy(
        **inputs, labels=labels
    )


def codebooks(batch, length, vocabulary=33):
    return network("", (batch, length), 3 * vocabulary) | {
        "labels": random_labels(vocabulary, batch, 3, length, ignored=0.5),
        "codebook_weights": [8, 6, 2],
    }


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_codebooks_match_fp64(backend, set_chunk_rows, vocabulary):
    set_chunk_rows(3)
    inputs = codebooks(2, 4 if vocabulary < 2000 else 1, vocabulary)
    inputs["labels"][:, 0], inputs["labels"][:, 1] = vocabulary - 1, -100
    check(codebook_cross_entropy, inputs, backend, upstream=0.25)


@pytest.mark.parametrize("case", ["padded", "packed", "empty_codebook"])
def test_codebooks_match_omnivoice(backend, case):
    golden = pytest.importorskip("safetensors.torch").load_file(GOLDEN)
    weight = golden["audio_heads.weight"]
    logits = golden.get(f"{case}.logits", golden["padded.logits"]).transpose(1, 2).flatten(2)
    # A position's 264 logits determine its 32 hidden values.
    hidden = (logits.double() @ weight.double().pinverse().T).float().to(DEVICE)
    weight = weight.to(DEVICE).requires_grad_()
    labels, shares = golden[f"{case}.labels"].to(DEVICE), tensor([8, 8, 6, 6, 4, 4, 2, 2])
    loss = codebook_cross_entropy(hidden, weight, labels, shares, backend=backend)
    loss.backward()
    torch.testing.assert_close(loss.cpu(), golden[f"{case}.loss"], rtol=0, atol=1e-5)
    expected = golden[f"{case}.grad.audio_heads.weight"]
    torch.testing.assert_close(weight.grad.cpu(), expected, rtol=0, atol=2e-6)


def test_with_shared_counts_the_parts_of_a_batch_add_up(backend):
    hidden, weight, labels, shares = codebooks(2, 4).values()
    weight.requires_grad_()
    whole = codebook_cross_entropy(hidden, weight, labels, shares, return_stats=True)
    assert whole.counts.tolist() == [(labels[:, c] != -100).sum() for c in range(3)]
    sums = reference.codebook_sums(hidden.double(), weight.double(), labels)
    assert_near(whole.sums, sums, 1e-6)
    options = {"counts": whole.counts, "return_stats": True, "backend": backend}
    first, second = (
        codebook_cross_entropy(hidden[[b]], weight, labels[[b]], shares, **options) for b in (0, 1)
    )
    for part_1, part_2, expected in zip(first, second, whole, strict=True):
        torch.testing.assert_close(part_1 + part_2, expected)
    torch.testing.assert_close(
        torch.autograd.grad(first.loss + second.loss, weight),
        torch.autograd.grad(whole.loss, weight),
    )


def test_only_labelled_pairs_get_logits():
    inputs = codebooks(2, 20)
    with profile(activities=[ProfilerActivity.CPU], with_flops=True) as run:
        codebook_cross_entropy(**inputs)
    flops = sum(event.flops for event in run.events() if event.name == "aten::addmm")
    assert flops == 2 * (inputs["labels"] != -100).sum() * 33 * 8


def test_without_an_ignore_index_every_label_counts(backend):
    inputs = network("", (3,), 33) | {"labels": tensor([0, 32, 7]), "token_weight": randn(3)}
    check(cross_entropy, inputs, backend, call=partial(cross_entropy, ignore_index=None))
    if DEVICE.type == "cpu":  # A GPU's failed assertion would end the process.
        with pytest.raises(ValueError, match=r"must be in \[0, 33\), but token \[1\] has -100"):
            cross_entropy(**inputs | {"labels": tensor([0, -100, 7])}, ignore_index=None)
