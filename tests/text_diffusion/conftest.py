import pytest

from tests.text_diffusion.support import RECORDS, small, write_lines, write_uneven_model
from tests.training.conftest import private_cache_and_one_thread, said  # noqa: F401
from tests.training.support import run
from tests.tts.conftest import command  # noqa: F401


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_uneven_model(folder)
    return folder


@pytest.fixture(scope="package")
def base(model, tmp_path_factory):
    return small(model, write_lines(tmp_path_factory.mktemp("data") / "train.jsonl", RECORDS))


@pytest.fixture(scope="package")
def baseline(base, tmp_path_factory):
    """A finished run of the small settings. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("baseline")
    run(folder, {"experiment.save_every": 1}, base)
    return folder
