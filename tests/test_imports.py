"""Which part of the code may import which."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from trainer.recipes import BUILT_IN

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in (ROOT / "python/trainer").rglob("*.py")
}
# From the bottom. A part may import those before it.
LAYERS = ["errors", "io", "config", "compute", "runs", "data", "models", "engine", "recipes"]
LAYERS += ["report", "commands", "api", "pipeline", "cli", "__main__"]
FAMILIES = [path.parent.name for path in ROOT.glob("python/trainer/models/*/family.py")]
PACKAGES = sorted({package.partition(".")[0] for package in BUILT_IN.values()})


def imports(folder):
    names = set()
    for path in [ROOT / folder] if (ROOT / folder).is_file() else (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path}: a relative import would escape this test"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def module_of(name):
    return name if name in MODULES else name.rpartition(".")[0]


# Imports inside functions and for type checking count too.
GRAPH = {name: {*map(module_of, imports(path))} & MODULES.keys() for name, path in MODULES.items()}
ARROWS = [(user.split("."), used.split(".")) for user in GRAPH for used in GRAPH[user]]


def test_no_arrow_points_up():
    assert len(ARROWS) > 500
    assert not [(a, b) for a, b in ARROWS if LAYERS.index(a[1]) < LAYERS.index(b[1])]


def test_there_are_no_circles():
    TopologicalSorter(GRAPH).prepare()


@pytest.mark.parametrize(("layer", "parts"), [("models", FAMILIES), ("recipes", PACKAGES)])
def test_families_and_recipes_stand_apart(layer, parts):
    """Only recipes and the pipeline import a family, and nothing imports a recipe."""
    inner = [(a, b) for a, b in ARROWS if b[1] == layer and b[2:3] and b[2] in parts]
    allowed = [["recipes"], ["pipeline"]] if layer == "models" else []
    assert inner and not [(a, b) for a, b in inner if a[:3] != b[:3] and a[1:2] not in allowed]


def test_tokenstream_stands_alone():
    packages = {name.partition(".")[0] for name in imports("python/tokenstream")}
    assert "numpy" in packages and not packages & {"trainer", "fusedloss"}


@pytest.mark.parametrize("part", ["cli.py", "api.py", "commands", "config", "engine", "report"])
def test_the_command_line_and_the_engine_name_no_recipe(part):
    """Not by a setting's key or a name, in any string but a docstring."""
    place = ROOT / "python/trainer" / part
    names = re.compile(rf"\b({'|'.join(BUILT_IN)}|verl|vortex|omnivoice)\b", re.IGNORECASE)
    for path in [place] if place.is_file() else place.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        prose = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in prose]
        assert not [text for text in texts if names.search(str(text))], path


def test_every_recipe_is_listed_as_built_in():
    recipes = ROOT / "python/trainer/recipes"
    folders = [path.parent.relative_to(recipes).parts for path in recipes.rglob("recipe.py")]
    assert sorted(BUILT_IN.values()) == sorted(map(".".join, folders))


def test_fusedloss_needs_only_torch_and_triton():
    packages = {name.partition(".")[0] for name in imports("kernels/fusedloss")}
    assert packages - sys.stdlib_module_names == {"fusedloss", "torch", "triton"}
