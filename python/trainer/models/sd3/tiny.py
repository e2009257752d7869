"""A whole SD3 pipeline of about a megabyte, with random weights. It needs no download."""

import string
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from trainer.io.files import atomically
from trainer.models.sd3.encoders import CLIP_POSITIONS, make_pipeline

_WIDTH = 8
_VOCABULARY = 1000


def write_tiny_pipeline(folder: Path) -> None:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        pipeline = make_pipeline(
            transformer=_transformer(),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
            vae=_autoencoder(),
            **_clip(""),
            **_clip("_2"),
            **_t5(),
        )
    with atomically(folder.resolve()) as draft:
        pipeline.save_pretrained(draft)


def _transformer() -> Any:
    return diffusers.SD3Transformer2DModel(
        sample_size=32,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=_WIDTH // 2,
        joint_attention_dim=_WIDTH,
        caption_projection_dim=_WIDTH,
        pooled_projection_dim=2 * _WIDTH,
    )


def _autoencoder() -> Any:
    vae: Any = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16,) * 4,
        norm_num_groups=4,
        latent_channels=16,
        shift_factor=0.0609,
        scaling_factor=1.5035,
    )
    # As initialised, the posterior's noise would drown the picture, leaving nothing to learn.
    with torch.no_grad():
        vae.quant_conv.weight[:16] *= 6
        vae.quant_conv.bias[16:] = -8
    return vae


def _clip(suffix: str) -> dict[str, Any]:
    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    config = transformers.CLIPTextConfig(
        vocab_size=_VOCABULARY,
        hidden_size=_WIDTH,
        projection_dim=_WIDTH,
        intermediate_size=2 * _WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=len(words) - 2,
        eos_token_id=len(words) - 1,
    )
    vocabulary = {word: number for number, word in enumerate(words)}
    return {
        f"text_encoder{suffix}": transformers.CLIPTextModelWithProjection(config),
        f"tokenizer{suffix}": transformers.CLIPTokenizer(
            vocabulary, [], model_max_length=CLIP_POSITIONS
        ),
    }


def _t5() -> dict[str, Any]:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits]
    config = transformers.T5Config(
        vocab_size=_VOCABULARY,
        d_model=_WIDTH,
        d_kv=_WIDTH // 2,
        d_ff=2 * _WIDTH,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    return {
        "text_encoder_3": transformers.T5EncoderModel(config),
        "tokenizer_3": transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0),
    }
