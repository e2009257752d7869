"""Masked multi-codebook text to speech, compatible with OmniVoice."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.config.load import PACKAGE
from trainer.config.settings import Device
from trainer.recipes.declaration import Declaration
from trainer.recipes.tts import omnivoice_json
from trainer.recipes.tts.settings import TTSSettings

_SUMMARY = "OmniVoice's own training JSON. Add data_config=FILE."


# Each command imports what it needs when it runs, so that help is quick.
def tts_shards(
    table: Annotated[str, Argument(help="JSON Lines or CSV of audio_path and text.")],
    output: Annotated[Path, Option(help="A new folder.")],
    codec: Annotated[
        str, Option(help="The codec's folder or hub id, or a checkpoint that holds it.")
    ] = "eustlb/higgs-audio-v2-tokenizer",
    dev: Annotated[int, Option(min=0, help="Samples to set aside for evaluation.")] = 0,
    shard_size: Annotated[int, Option(min=1, help="Samples per shard.")] = 1000,
    encoding: Annotated[str | None, Option(help="The table's encoding, if not UTF-8/16.")] = None,
    device: Annotated[Device, Option(help="Where to run.")] = "auto",
) -> None:
    """Encode audio files and their transcripts as OmniVoice's shards, with a data config."""
    from trainer.recipes.tts.shards import prepare

    table = expanduser(table)  # noqa: PTH111 - a Path would fold a URL's slashes.
    prepare(
        table, output, codec=codec, dev=dev, shard_size=shard_size, encoding=encoding, device=device
    )


def tts_tiny(output: Annotated[Path, Option(help="A new folder.")] = Path("data/tts-tiny")) -> None:
    """Write a toy text-to-codes task and a tiny backbone, for config=tts_tiny."""
    from trainer.recipes.tts.tiny import write_task

    write_task(output)


RECIPE = Declaration(
    recipe="trainer.recipes.tts.recipe:TTS",
    settings=TTSSettings,
    translator=omnivoice_json,
    data_commands={"tts": tts_shards, "tts-tiny": tts_tiny},
    made_by={"data/tts-tiny": "tts-tiny"},
    configs={PACKAGE / "configs/omnivoice_train.json": _SUMMARY},
)
