"""Training and planning from verl-omni's command line."""

import os
import sys
from collections.abc import Sequence

from tokenstream import FileError
from trainer.commands.launch import run_ranks
from trainer.config.load import Request
from trainer.recipes.dpo.verl import VerlCommand
from trainer.terminal import log


def train_as_verl(arguments: Sequence[str]) -> None:
    launched = os.environ.get("WORLD_SIZE")
    command = VerlCommand(arguments, int(launched) if launched else None)
    if command.ranks > 1 and not launched:
        sys.exit(run_ranks(arguments, command.ranks))

    # Only now, since a process that merely starts the ranks needs no torch.
    from trainer.commands.train import train_as_requested

    request = command.request(_count_pairs)
    for warning in command.warnings:
        log.warning(warning)
    train_as_requested(request)


def request_to_plan(arguments: Sequence[str], gpus: int | None) -> tuple[Request, int]:
    """The settings, and the number of ranks that their batch is divided among."""

    def count_if_there(request: Request) -> int | None:
        try:
            return _count_pairs(request)
        except FileError:
            return None

    command = VerlCommand(arguments, gpus, planning=True)
    request = command.request(count_if_there)
    for warning in command.warnings:
        log.warning(warning)
    return request, command.ranks


def _count_pairs(request: Request) -> int:
    from trainer.data.streams import open_stream
    from trainer.recipes.dpo.settings import DPOSettings

    settings = request.settings(DPOSettings)
    dpo = settings.dpo
    with open_stream(
        dpo.data, settings.dataloader, batch_size=1, holdout=settings.evaluation.holdout
    ) as stream:
        return stream.num_rows
