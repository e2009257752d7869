"""The `report` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.config.settings import Device
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.recipes.gallery import GalleryRequest
from trainer.report.folder import ReportFolder
from trainer.runs.folder import RunFolder


def report(
    folders: Annotated[list[Path], Argument(help="Runs, or folders that `data encode` wrote.")],
    output: Annotated[Path, Option(help="A new folder, or an earlier report to refresh.")],
    model: Annotated[
        str | None, Option(help="The model that decodes stored codes. Default: that of a run.")
    ] = None,
    clips: Annotated[
        int, Option(min=0, max=200, help="Rows to decode from each pool or encoded folder.")
    ] = 8,
    device: Annotated[Device, Option(help="Where to decode them.")] = "auto",
) -> None:
    """Write a page of curves, scores, samples and settings, which opens without a network."""
    named = _named([folder.expanduser() for folder in folders])
    destination = ReportFolder(output.expanduser())
    from trainer.report.page import render
    from trainer.report.run import Run

    data = {name: path for name, path in named.items() if not RunFolder(path).is_run}
    runs = [Run.read(name, RunFolder(path)) for name, path in named.items() if name not in data]
    request = GalleryRequest(
        count=clips,
        device=device,
        model=model,
        runs=[run.settings for run in runs if run.settings],
        cached=destination.cached,
    )
    destination.publish(render(runs, data, request, destination))
    log.info(f"Wrote {destination.page}")


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """Name each folder by as few of its path's last parts as tell it from the others."""
    for folder in folders:
        if not folder.is_dir():
            problem = "this is a file" if folder.exists() else "there is no such folder"
            raise UserError(f"{folder}: {problem}. Give the experiment.output_dir of a run.")
    given = {folder.resolve().parts: folder for folder in folders}
    named = {}
    for parts, folder in given.items():
        length = 1
        while any(other[-length:] == parts[-length:] for other in given.keys() - {parts}):
            length += 1
        named[str(Path(*parts[-length:]))] = folder
    return named
