"""Offline Diffusion-DPO: move SD3 towards the winners of stored pairs of pictures."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.config.load import PACKAGE
from trainer.config.settings import Device
from trainer.recipes.declaration import Declaration
from trainer.recipes.dpo.settings import DPOSettings
from trainer.recipes.dpo.verl import VerlCommand

_SUMMARY = "verl-omni's arguments for offline DPO, to put on the command line."


# Each command imports what it needs when it runs, so that help is quick.
def dpo_pairs(
    table: Annotated[str, Argument(help="CSV or JSON Lines of prompt, img_win and img_lose.")],
    model: Annotated[str, Option(help="An SD3 pipeline's folder or hub id.")],
    output: Annotated[Path, Option(help="A new parquet file.")],
    height: Annotated[int, Option(min=1, help="Resize pictures to this height.")] = 512,
    width: Annotated[int, Option(min=1, help="Resize pictures to this width.")] = 512,
    negative_prompt: Annotated[str, Option(help="The negative for rows that lack one.")] = " ",
    prompt_length: Annotated[int, Option(min=1, max=512, help="Tokens that T5 reads.")] = 256,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds the VAE's sampling.")] = 0,
    encoding: Annotated[str | None, Option(help="The table's encoding, if not UTF-8/16.")] = None,
    device: Annotated[Device, Option(help="Where to run.")] = "auto",
) -> None:
    """Encode prompts with their winning and losing pictures as a preference parquet."""
    from trainer.recipes.dpo.prepare import Encoding, prepare

    options = Encoding(
        model=model,
        height=height,
        width=width,
        negative_prompt=negative_prompt,
        t5_positions=prompt_length,
        seed=seed,
        device=device,
    )
    table = expanduser(table)  # noqa: PTH111 - a Path would fold a URL's slashes.
    prepare(table, output, options, encoding)


def dpo_dummy(
    model: Annotated[Path, Option(help="The tiny pipeline's folder, made if absent.")] = Path(
        "models/sd3-tiny"
    ),
    output: Annotated[Path, Option(help="A parquet file.")] = Path("data/smoke.parquet"),
    pairs: Annotated[int, Option(min=1, help="How many pairs to write.")] = 4,
    size: Annotated[int, Option(min=1, help="The pictures' side, in pixels.")] = 256,
) -> None:
    """Write a tiny random SD3 pipeline, and pairs in which red beats blue. Works offline."""
    from trainer.recipes.dpo.dummy import write_dummy

    write_dummy(model, output, pairs, size)


RECIPE = Declaration(
    recipe="trainer.recipes.dpo.recipe:DPO",
    settings=DPOSettings,
    command_line=VerlCommand,
    data_commands={"dpo": dpo_pairs, "dpo-dummy": dpo_dummy},
    made_by={"data/pairs.parquet": "dpo"},
    configs={PACKAGE / "configs/verl_offline_dpo.args": _SUMMARY},
)
