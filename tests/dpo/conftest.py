import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from safetensors.torch import load_file

from tests.dpo.support import PAIRS, small, transformer
from tests.training.conftest import private_cache_and_one_thread, said  # noqa: F401
from tests.training.support import run
from trainer.recipes.dpo.dummy import write_tiny_pipeline


@pytest.fixture(scope="package")
def expected():
    return load_file(PAIRS.with_name("expected.safetensors"))


@pytest.fixture(scope="package")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    write_tiny_pipeline(folder)
    return folder


@pytest.fixture(scope="package")
def model(tmp_path_factory, pipeline):
    """Only a transformer and a scheduler, in fp16, with what SD3.5 added to SD3."""
    torch.manual_seed(1)
    additions = {"qk_norm": "rms_norm", "dual_attention_layers": [0]}
    network = SD3Transformer2DModel.from_config(transformer(pipeline).config | additions)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if "norm_" in name and weight.ndim == 1:
                weight.uniform_(0.5, 1.5)
    folder = tmp_path_factory.mktemp("model")
    network.half().save_pretrained(folder / "transformer")
    FlowMatchEulerDiscreteScheduler(shift=3.0).save_pretrained(folder / "scheduler")
    return folder


@pytest.fixture(scope="package")
def baseline(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("baseline")
    run(folder, {"evaluation.data": PAIRS, "evaluation.every": 1}, small(model))
    return folder
