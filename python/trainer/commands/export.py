"""The `export` command."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from trainer.commands.runs import Choice, find_model, open_run
from trainer.errors import UserError
from trainer.io.files import new_folder, require_unused
from trainer.io.terminal import log


def export_model(name: str, overrides: Sequence[str], choice: Choice, output: Path | None) -> None:
    if overrides and "=" not in overrides[0]:
        raise UserError(f"Give the folder to write as --output {overrides[0]}.")
    ema = "-ema" * choice.ema
    with ExitStack() as held:
        found = find_model(name, overrides, choice, held)
        if isinstance(found, Path):
            recipe, run = open_run(found, overrides, choice, held)
            output = output or found / "export" / (run.checkpoint.folder.name + ema)
        elif found.run:
            output = output or found.run.path / "export" / (found.run.final.name + ema)
        if output is None:
            raise UserError(
                f"{name} is not a run's folder, so say where to write it: --output DIR."
            )
        require_unused(output)
        with new_folder(output.resolve()) as draft:
            if isinstance(found, Path):
                recipe.export(run, draft)
            else:
                found.recipe.export_pretrained(found.model, draft, *found.arguments)
    log.info(f"Wrote {output}")
