from tests.clips.test_encode import encode  # noqa: F401
from tests.training.conftest import command, private_cache_and_one_thread  # noqa: F401
