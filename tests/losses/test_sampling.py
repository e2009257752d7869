import hashlib
import math
import struct

import pytest
import torch

from fusedloss import NoiseKey, _noise, guided_sample
from tests.losses import reference
from tests.losses.reference import DEVICE, VOCABULARIES, network, randn, tensor


def plain_gumbel(key, sample, position, counter):
    """The noise that users depend on, in Python's integers."""

    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    digest = hashlib.blake2b(struct.pack("<3q", key.seed, key.step, key.draw), digest_size=12)
    a, b, c = struct.unpack("<3I", digest.digest())
    token = (mix((key.first_sample + sample) ^ a) + mix(position ^ b)) % 2**32
    return -math.log(-math.log((mix(token ^ mix(counter ^ c)) % 2**24 | 1) / 2**24))


def plain_sample(logits, key, sample, position):
    def winner(scores, first_counter):
        noise = [plain_gumbel(key, sample, position, first_counter + i) for i in range(len(scores))]
        return int((scores + torch.tensor(noise)).argmax())

    tiles = logits.cpu().split(256)
    tile = winner(torch.stack([tile.logsumexp(0) for tile in tiles]), 256)
    return 256 * tile + winner(tiles[tile], 0)


def assert_follows(codes, probabilities):
    """A chi-square test, with neighbours pooled until each bin expects about 10 draws."""
    expected = probabilities.double().cpu() * codes.numel()
    bins = (expected.cumsum(0) - expected).div(10).long().clamp(max=codes.numel() // 10 - 1)
    bins = bins.unique(return_inverse=True)[1]
    expected = bins.bincount(expected)
    observed = bins[codes.flatten().cpu()].bincount(minlength=len(expected))
    statistic = ((observed - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2)
    assert 1e-4 < p_value < 1 - 1e-4


@pytest.mark.parametrize("vocabulary", [1, 256, 257, *VOCABULARIES])
def test_draws_what_the_definition_draws(backend, vocabulary):
    inputs = network("", (2, 3), vocabulary, guided=True)
    key, scale = NoiseKey(2**62 + 1, step=5, draw=2, first_sample=9), tensor([7.0, 1.0])
    codes = guided_sample(**inputs, key=key, scale=scale, temperature=0.8, backend=backend)
    hidden, weight, uncond = (value.double() for value in inputs.values())
    logits = reference.logits(hidden, weight, uncond=uncond, scale=scale) / 0.8
    assert codes.dtype == torch.int64
    assert codes.tolist() == [
        [plain_sample(logits[b, n], key, b, n) for n in range(3)] for b in range(2)
    ]


@pytest.mark.parametrize("vocabulary", [17, 1025, 5000])
def test_follows_the_softmax(backend, vocabulary):
    interpreted = backend == "triton" and DEVICE.type == "cpu"
    logits = randn(vocabulary, 1, std=2.0) + torch.linspace(0, 3, vocabulary).to(DEVICE)[:, None]
    ones = torch.ones(10, 6 if interpreted else 4000, 1, device=DEVICE)
    codes = guided_sample(ones, logits, key=NoiseKey(3), temperature=1.5, backend=backend)
    assert_follows(codes, (logits[:, 0] / 1.5).softmax(0))


@pytest.mark.parametrize("change", ["seed", "step", "draw", "first_sample", "position"])
def test_neighbouring_draws_are_independent(change):
    def draw(**fields):
        key = NoiseKey(**{"seed": 0} | fields)
        return guided_sample(torch.zeros(100, 200, 1), torch.zeros(16, 1), key=key)

    first = draw()
    second = first.roll(1, 1) if change == "position" else draw(**{change: 1})
    assert_follows(first * 16 + second, torch.full([256], 1 / 256))


def test_tokens_do_not_depend_on_chunks_or_on_how_the_batch_is_split(backend, set_chunk_rows):
    hidden, weight = network("", (3, 4), 3000).values()
    whole = guided_sample(hidden, weight, key=NoiseKey(1), backend="torch")
    for rows in (1, 5):
        set_chunk_rows(rows)
        assert torch.equal(guided_sample(hidden, weight, key=NoiseKey(1), backend=backend), whole)
    rest = guided_sample(hidden[1:], weight, key=NoiseKey(1, first_sample=1), backend=backend)
    last = guided_sample(hidden[2], weight, key=NoiseKey(1, first_sample=2), backend=backend)
    assert torch.equal(rest, whole[1:])
    assert torch.equal(last, whole[2])


def test_ruled_out_codes_are_never_drawn_and_large_logits_still_vary(backend):
    logits = torch.full((4200, 1), -torch.inf, device=DEVICE)
    logits[[2100, 2101, 4199]] = 1e12
    codes = guided_sample(logits.new_ones(30, 1), logits, key=NoiseKey(0), backend=backend)
    assert set(codes.tolist()) == {2100, 2101, 4199}


@pytest.mark.parametrize("vocabulary", [17, 300])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_row_without_a_distribution_still_gives_a_valid_code(backend, vocabulary, value):
    logits = torch.full((vocabulary, 1), value, device=DEVICE)
    code = guided_sample(logits.new_ones(1, 1), logits, key=NoiseKey(0), backend=backend)
    assert 0 <= code < vocabulary


def test_noise_is_finite_at_both_ends_of_the_hash(monkeypatch):
    monkeypatch.setattr(_noise, "mix", lambda bits: bits)
    ends = torch.tensor([0, -1], dtype=torch.int32)
    assert _noise.gumbel(ends, ends[:1]).isfinite().all()


def test_narrow_fp32_heads_ignore_reduced_matmul_precision(backend):
    """The two logits differ by 100, in bits that TF32 and bf16 would drop."""
    weight = torch.zeros(64, 64, device=DEVICE)
    weight[:2, 0] = tensor([1e6, 1e6 + 100])
    hidden = torch.ones(32, 64, device=DEVICE)
    torch.set_float32_matmul_precision("medium")
    try:
        codes = guided_sample(hidden, weight, key=NoiseKey(0), backend=backend)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (codes == 1).all()
