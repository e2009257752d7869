import pytest
import torch
from safetensors.torch import load_file

from tests.training.conftest import command, private_cache_and_one_thread, said  # noqa: F401
from tests.training.support import run
from tests.tts.support import GOLDEN, SMALL


@pytest.fixture(scope="package")
def expected():
    return load_file(GOLDEN / "expected.safetensors")


@pytest.fixture(scope="package")
def baseline(tmp_path_factory):
    """A finished run of the small settings. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("baseline")
    run(folder, {"save_steps": 1, "eval_steps": 2}, SMALL)
    return folder


@pytest.fixture(scope="package")
def codec(tmp_path_factory):
    """The real class with the release's rates, tiny and random: 8 codebooks of 32 codes."""
    from transformers import HiggsAudioV2TokenizerConfig, HiggsAudioV2TokenizerModel

    ratios = [8, 5, 4, 2, 3]
    config = HiggsAudioV2TokenizerConfig(
        target_bandwidths=[1],
        codebook_size=32,
        codebook_dim=8,
        acoustic_model_config={
            "model_type": "dac",
            "encoder_hidden_size": 2,
            "decoder_hidden_size": 32,
            "hidden_size": 8,
            "downsampling_ratios": ratios,
            "upsampling_ratios": ratios,
        },
        semantic_model_config={
            "model_type": "hubert",
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 16,
            "conv_dim": [8] * 7,
            "num_conv_pos_embedding_groups": 2,
        },
    )
    torch.manual_seed(0)
    model = HiggsAudioV2TokenizerModel(config)
    # As initialised, every code is the same vector and every sound is silence.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1 and len(weight) > 1:
                weight.normal_(std=0.7 * weight[0].numel() ** -0.5)
        for quantizer in model.quantizer.quantizers:
            quantizer.codebook.embed.normal_(std=0.1)
    folder = tmp_path_factory.mktemp("codec")
    model.save_pretrained(folder)
    return folder
