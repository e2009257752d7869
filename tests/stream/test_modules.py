"""How the modules of tokenstream and fusedloss import each other."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest


def imported(path):
    """Every dotted name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ["python/tokenstream", "kernels/fusedloss"])
def test_no_imports_form_a_circle(package):
    folder = Path(__file__).parents[2] / package
    paths = {f"{folder.name}.{path.stem}": path for path in folder.glob("*.py")}
    graph = {name: paths.keys() & imported(path) for name, path in paths.items()}
    assert any(graph.values())
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)
