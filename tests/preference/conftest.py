import pytest

from tests.clips.test_encode import encode  # noqa: F401
from tests.preference.support import small
from tests.training.conftest import command, private_cache_and_one_thread, said  # noqa: F401
from tests.training.support import run
from tests.training.test_data_sources import served  # noqa: F401


@pytest.fixture(scope="package", params=[0, 2], ids=["full", "lora"])
def baseline(request, tmp_path_factory):
    """A finished run's folder, and its settings."""
    folder = tmp_path_factory.mktemp("baseline")
    settings = small(folder) | {"preference.lora_rank": request.param, "evaluation.every": 3}
    run(folder / "run", base=settings)
    return folder / "run", settings
