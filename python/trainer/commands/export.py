from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from trainer.commands.runs import Choice, find_model, open_run
from trainer.errors import UserError
from trainer.io.files import new_folder, require_unused
from trainer.terminal import log


def export_model(name: str, overrides: Sequence[str], choice: Choice, output: Path | None) -> None:
    if overrides and "=" not in overrides[0]:
        raise UserError(f"Give the folder to write as --output {overrides[0]}.")
    found, ema = find_model(name, overrides, choice), "-ema" * choice.ema
    if isinstance(found, Path):
        recipe, run = open_run(found, overrides, choice)
        write: Callable[[Path], None] = partial(recipe.export, run)
        output = output or found / "export" / (run.checkpoint.folder.name + ema)
    else:

        def write(draft: Path) -> None:
            found.recipe.export_pretrained(found.model, draft, *found.arguments)

        if found.run:
            output = output or found.run.path / "export" / (found.run.final.name + ema)
    if output is None:
        raise UserError(f"{name} is not a run's folder, so say where to write it: --output DIR.")
    require_unused(output)
    with new_folder(output.resolve()) as draft:
        write(draft)
    log.info(f"Wrote {output}")
