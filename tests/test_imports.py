"""Imports point one way, wherever in a file they stand."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
LAYERS = [
    "errors extras",
    "engines",
    "frameworks",
    "rope rope_parameters scaling axes batch serving learned positions grids weights methods",
    "attention",
    "readers",
    "writers checking",
    "hf mlx_lm interop nn",
    "extension hooks",
    "evaluation",
    "cli",
    "__main__",
]
LAYER_OF = {f"ropewalk.{name}": number for number, names in enumerate(LAYERS) for name in names.split()}


def imports(source):
    """ropewalk's modules that some code names: at the top, in a function, for typing, or through `import_module`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                names.add(module if (module := f"{node.module}.{alias.name}") in MODULES else node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names |= {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
    return names & MODULES.keys()


@pytest.fixture(scope="module")
def graph():
    return {name: imports(path.read_text(encoding="utf-8")) - {name} for name, path in MODULES.items()}


def test_every_kind_of_import_is_seen():
    source = """
import ropewalk.axes
def late():
    from ropewalk import frameworks, Rope
    from ropewalk.hf import anything
    return import_module("ropewalk.cli" if late else "numpy")
"""
    assert imports(source) == {"ropewalk", *(f"ropewalk.{name}" for name in ("axes", "frameworks", "hf", "cli"))}


def test_no_module_imports_from_a_higher_layer(graph):
    def layer(module):
        return LAYER_OF["ropewalk.cli" if module == "ropewalk" else ".".join(module.split(".")[:2])]

    assert not [(module, target) for module in graph for target in graph[module] if layer(target) > layer(module)]


def test_there_is_no_cycle(graph):
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)
