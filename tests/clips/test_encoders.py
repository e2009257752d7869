"""The encoders against upstream's outputs, and the palette against the demos' own codes."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.clips.support import CPU, DEMO, GOLDEN, VIDEO_TEACHER, demo_grid
from trainer.errors import UserError
from trainer.models.ursa.decoders import DecoderFolder


def copy_with(folder, name, **changes):
    config = shutil.copytree(GOLDEN / name, folder / "vae") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return DecoderFolder(folder / "vae")


@pytest.mark.parametrize("medium", ["clip", "image"])
@pytest.mark.parametrize("kind", ["cosmos", "ibq"])
def test_latents_and_codes_are_upstreams(kind, medium):
    golden = load_file(GOLDEN / "expected.safetensors")
    pixels, latents, ids = (golden[f"{kind}_{medium}_{x}"] for x in ("pixels", "latents", "ids"))
    encoder, seen = DecoderFolder(GOLDEN / f"{kind}_vae").load_encoder(CPU), []
    encoder.quant_conv.register_forward_hook(lambda _, __, output: seen.append(output))
    assert encoder.codes(pixels[0].permute(1, 2, 3, 0).numpy()).tolist() == ids[0].tolist()
    got = torch.stack(seen, dim=2) if kind == "ibq" else seen[0]
    torch.testing.assert_close(got, latents, atol=1e-4, rtol=1e-4)


def test_49_frames_give_13_whatever_the_tile_size(tmp_path):
    encoder = copy_with(tmp_path, "cosmos_vae", sample_frames=17).load_encoder(CPU)
    assert encoder.codes(np.zeros((49, 16, 24, 3), np.uint8)).shape == (13, 2, 3)


@pytest.mark.parametrize("size", [(8, 16, 24), (9, 20, 24)])
def test_a_clip_that_does_not_fit_the_strides_is_refused(size):
    encoder = DecoderFolder(GOLDEN / "cosmos_vae").load_encoder(CPU)
    with pytest.raises(ValueError, match="does not fit the strides"):
        encoder.codes(np.zeros((*size, 3), np.uint8))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ibq_vae", {"_quantizer_name": "LFQuantizer"}, "LFQuantizer, not VQuantizer"),
        ("ibq_vae", {"spatial_stride": 16}, "strides must be 1 and 2"),
        ("ibq_vae", {"attn_down_block": False}, "encoder.down_blocks.1.attentions"),
        ("cosmos_vae", {"temporal_stride": 8}, "strides 4 and 8"),
    ],
)
def test_another_design_is_refused(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        copy_with(tmp_path, name, **changes).load_encoder(CPU)


def test_the_palette_recovers_the_demos_codes_backdrop_included():
    digits = torch.arange(64).view(1, 8, 8) % 17
    for model, grids in [(VIDEO_TEACHER, map(demo_grid, range(72))), (DEMO / "teacher", [digits])]:
        vae = DecoderFolder(model / "vae")
        encoder, decoder = vae.load_encoder(CPU), vae.load(CPU)
        for grid in grids:
            assert encoder.codes(decoder.clip(grid)).tolist() == grid.tolist()
