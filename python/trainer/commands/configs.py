"""The `configs` command, which lists the shipped configs or prints one."""

from pathlib import Path

from trainer.config.load import PACKAGE, find_config
from trainer.io.files import read_text
from trainer.recipes import declarations


def declared_configs() -> dict[str, Path]:
    return {path.stem: path for path in _summaries()}


def show_configs(name: str | None) -> None:
    folder, summaries = PACKAGE / "configs", _summaries()
    paths = [*sorted(folder.glob("*.*")), *summaries, *sorted(folder.glob("launch/*"))]
    shipped = {path.stem: path for path in paths}
    if name:
        print(read_text(shipped.get(name) or find_config(name)), end="")
        return
    for stem, path in shipped.items():
        comments = (line[2:] for line in read_text(path).splitlines() if line.startswith("# "))
        print(f"{stem:<28}{summaries.get(path) or next(comments, '')}")


def _summaries() -> dict[Path, str]:
    return {path: text for each in declarations().values() for path, text in each.configs.items()}
