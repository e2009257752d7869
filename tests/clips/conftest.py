from tests.training.conftest import command, private_cache_and_one_thread  # noqa: F401
