"""Dummy inputs: a random SD3 pipeline of about a megabyte, and pairs in which red beats blue."""

import random
import string
from pathlib import Path
from typing import Any

import diffusers
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from trainer.io.files import atomically
from trainer.io.terminal import log
from trainer.models.sd3.folder import CLIP_POSITIONS, make_pipeline
from trainer.recipes.dpo.prepare import Encoding, Preference, write_pairs

_SOURCE = "tokenstream-trainer dummy pairs"
_THINGS = ("wall", "sky", "door", "flag", "field", "curtain", "kite")
_WIDTH = 8
_VOCABULARY = 1000


def write_dummy(model: Path, output: Path, pairs: int, size: int) -> None:
    """Write the pipeline and the pairs, but keep an existing pipeline or a file of real pairs."""
    model, output = model.expanduser(), output.expanduser()
    if _is_vacant(model):
        write_tiny_pipeline(model)
        log.info(f"Wrote a tiny random pipeline to {model}")
    if output.exists() and not _holds_dummies(output):
        log.warning(f"{output} holds other data, so it stays as it is and no pairs are written.")
        return
    shades, preferences = random.Random(0), []
    for index in range(pairs):
        strong, weak = shades.randint(192, 255), shades.randint(0, 64)
        paths = [
            output.parent / f"{output.stem}-pictures/{index:04d}-{n}.png" for n in ("win", "lose")
        ]
        for path, colour in zip(paths, ((strong, weak, weak), (weak, weak, strong)), strict=True):
            with atomically(path) as temporary:
                Image.new("RGB", (size, size), colour).save(temporary, "PNG")
        prompt = f"a plain {shades.choice(_THINGS)}"
        preferences.append(Preference(output.as_posix, prompt, paths[0], paths[1]))
    write_pairs(preferences, output, Encoding(model=str(model), height=size, width=size), _SOURCE)


def _is_vacant(model: Path) -> bool:
    if model.exists():
        return model.is_dir() and not any(model.iterdir())
    # A folder with a published model's id as its name would stand in for it in every later run.
    return model.parent != Path("stabilityai")


def _holds_dummies(path: Path) -> bool:
    try:
        return set(pq.read_table(path, columns=["data_source"])[0].to_pylist()) == {_SOURCE}
    except (pa.ArrowException, OSError):
        return False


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
    with atomically(folder.resolve()) as temporary:
        pipeline.save_pretrained(temporary)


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
