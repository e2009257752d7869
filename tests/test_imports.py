"""Which part of the code may import which."""

import ast
import re
import sys
from pathlib import Path

import pytest

from trainer.recipes import BUILT_IN

ROOT = Path(__file__).parent.parent
RECIPES = [path.parent.name for path in ROOT.glob("python/trainer/recipes/*/recipe.py")]
# The demos are these two recipes' toy tasks.
WITH_DEMOS = ["denoise", "distill", "preference"]
ABOVE_RECIPES = ["trainer.api", "trainer.cli", "trainer.commands", "trainer.demo"]
ABOVE_CONFIG = ["trainer.engine", "trainer.models", "trainer.recipes", *ABOVE_RECIPES]
SHARED = ["draws", "sampling_request", "signals", "terminal", "transfer"]
FORBIDDEN = {
    "python/tokenstream": ["trainer", "fusedloss"],
    "python/trainer/config": [*ABOVE_CONFIG, "torch"],
    **{f"python/trainer/{name}.py": [*ABOVE_CONFIG, "trainer.config"] for name in SHARED},
    **{f"python/trainer/{name}.py": ABOVE_CONFIG for name in ("attention", "recomputation")},
    "python/trainer/io": [*ABOVE_CONFIG, "trainer.config", "trainer.data"],
    "python/trainer/data": ["trainer.models", "trainer.recipes", *ABOVE_RECIPES],
    "python/trainer/engine": ["trainer.models", "trainer.recipes", *ABOVE_RECIPES],
    "python/trainer/recipes/ursa": [*ABOVE_RECIPES, *(f"trainer.recipes.{r}" for r in RECIPES)],
    "python/trainer/models": ["trainer.engine", "trainer.recipes", *ABOVE_RECIPES],
    **{
        f"python/trainer/recipes/{recipe}": ABOVE_RECIPES[: -1 if recipe in WITH_DEMOS else None]
        + [f"trainer.recipes.{other}" for other in RECIPES if other != recipe]
        for recipe in RECIPES
    },
}


def imports(folder):
    names = set()
    for path in [ROOT / folder] if folder.endswith(".py") else (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path}: a relative import would escape this test"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert names
    return names


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_go_one_way(folder):
    forbidden = tuple(f"{name}." for name in FORBIDDEN[folder])
    assert {name for name in imports(folder) if f"{name}.".startswith(forbidden)} == set()


@pytest.mark.parametrize("part", ["cli.py", "api.py", "declaration.py", "commands", "config"])
def test_the_command_line_knows_no_recipe(part):
    """Neither by an import, nor by a setting's key or a name in any string but a docstring."""
    place = ROOT / "python/trainer" / part
    particular = ("trainer.demo", "trainer.models", *(f"trainer.recipes.{r}." for r in RECIPES))
    assert not [name for name in imports(f"python/trainer/{part}") if name.startswith(particular)]
    names = re.compile(rf"\b({'|'.join(RECIPES)}|verl|vortex|omnivoice)\b", re.IGNORECASE)
    for path in [place] if place.is_file() else place.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        prose = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in prose]
        assert not [text for text in texts if names.search(str(text))], path


def test_every_folder_is_listed_as_a_built_in_recipe():
    assert sorted(BUILT_IN) == sorted(RECIPES)


def test_fusedloss_needs_only_torch_and_triton():
    packages = {name.partition(".")[0] for name in imports("kernels/fusedloss")}
    assert packages - sys.stdlib_module_names == {"fusedloss", "torch", "triton"}
