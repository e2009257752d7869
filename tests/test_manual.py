"""The manual's tables of settings, `train --help` and the code agree."""

import re
import tomllib
from pathlib import Path

import pytest
from docs.update_tables import TABLE, table
from packaging.requirements import Requirement

from tests.training.support import ROOT
from trainer.commands.train import print_settings
from trainer.config import schema
from trainer.recipes import BUILT_IN, declaration_of

DOCS = Path(__file__).parent.parent / "docs"
PAGES = {page.name: page.read_text(encoding="utf-8") for page in DOCS.glob("*.md")}


def test_the_tables_are_up_to_date():
    stale = [name for name, text in PAGES.items() if TABLE.sub(table, text) != text]
    assert not stale, "Run python docs/update_tables.py"


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_every_setting_is_explained_in_the_help_and_in_a_table(recipe, capsys):
    print_settings([f"recipe={recipe}"])
    shown = " ".join(capsys.readouterr().out.split())
    tables = PAGES[f"{'distillation' if recipe == 'distill' else recipe.replace('_', '-')}.md"]
    tables += PAGES["settings.md"]
    rows = [row for found in TABLE.finditer(tables) for row in found[0].splitlines()]
    keys = [key for key, _ in schema.leaves(declaration_of(recipe).settings) if key != "recipe"]
    for key in keys:
        # Distillation has two optimisers, and its own name for the loader.
        shared = key.replace("_student.", ".").replace("_aux.", ".").removeprefix("prompt_")
        starts = (f"| `{key}`", f"| `{shared}`")
        row = next(row for row in rows if row.startswith(starts))
        setting, default, meaning = row.strip("| ").replace("`", "", 2).split(" | ")
        assert meaning
        assert f"{key}{' †' * ('†' in setting)} = {default.strip('`')} {meaning}" in shown


def test_the_bare_machines_versions_are_ones_that_the_package_accepts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    accepted = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    pins = re.findall(r"(\S+)==([\d.]+)\.\*", (ROOT / "tests/gpu/bare-machine.txt").read_text())
    assert pins and all(version in accepted[name] for name, version in pins)
