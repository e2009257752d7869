import pytest

from tests.science_lm.support import SMALL, records, write_model, write_records
from tests.training.conftest import private_cache_and_one_thread, said  # noqa: F401
from tests.training.support import run
from tests.tts.conftest import command  # noqa: F401


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_model(folder, tie_word_embeddings=True)
    return folder


@pytest.fixture(scope="package")
def sources(tmp_path_factory):
    """Their documents are named g0, g1 and so on, after the first letter of the source."""
    folder = tmp_path_factory.mktemp("sources")
    return {
        name: str(write_records(folder / f"{name}.jsonl", records(300, name[0], seed)))
        for seed, name in enumerate(("general", "science", "reasoning", "papers"))
    }


@pytest.fixture(scope="package")
def small(llama, sources):
    """Four steps, which pass through three stages."""
    return SMALL | {"model_name_or_path": llama, "train_files": sources, "evaluation.holdout": 5}


@pytest.fixture(scope="package")
def baseline(tmp_path_factory, small, private_cache_and_one_thread):  # noqa: F811
    """A finished run of the small settings. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("baseline")
    run(folder, {"save_interval": 2, "eval_interval": 2}, small)
    return folder
