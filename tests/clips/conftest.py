from tests.training.conftest import command, private_cache_and_one_thread  # noqa: F401


def list_encode():
    from trainer import cli
    from trainer.recipes.denoise.encode_command import encode

    cli.data.command()(encode)


list_encode()
