import pytest

from tests.gpu.agreement import EVERY_STEP
from tests.gpu.recipes import distill
from tests.training.support import load, run

PLAINEST = {
    "training.device": "cpu",
    "training.mixed_precision": "no",
    "training.activation_checkpointing": False,
}


@pytest.fixture(scope="package", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENSTREAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def recipe():
    return distill


@pytest.fixture(scope="module")
def base(recipe, tmp_path_factory):
    try:
        settings = recipe(tmp_path_factory.mktemp("inputs")) | PLAINEST | EVERY_STEP
        load("unused", base=settings)
    except ImportError as error:
        pytest.skip(f"{recipe.__name__} lacks a library: {error}")
    return settings


@pytest.fixture(scope="module")
def on_the_cpu(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    run(folder, base=base)
    return folder
