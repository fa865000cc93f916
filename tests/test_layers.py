"""Imports run one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import privkernels
from privkernels.runtime import torch_internals

ROOT = Path(privkernels.__file__).parent
LAYERS = [
    "cli", "audit integrations deploy bench", "methods", "training", "tasks", "report similarity",
    "dp", "models losses", "data", "runtime", "ops",
]  # fmt: skip
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    """The modules that it imports, within functions and for type checking too."""
    pending, package = [ast.parse(path.read_text())], path.relative_to(ROOT).parent.parts
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*package[: len(package) + 1 - node.level], *(node.module or "").split(".")]
            for alias in node.names:
                folder, own = ROOT.joinpath(*base), ROOT.joinpath(*base, alias.name)
                places = own.with_suffix(".py"), own / "__init__.py", folder / "__init__.py"
                yield next(filter(Path.exists, (*places, folder.with_suffix(".py"))))
        else:
            pending += ast.iter_child_nodes(node)


def test_imports_run_one_way():
    graph = {path: set(imported(path)) for path in ROOT.rglob("*.py")}
    for path, targets in graph.items():
        for target in targets:
            own, other = (p.relative_to(ROOT).parts[0].removesuffix(".py") for p in (path, target))
            if target.name != "torch_internals.py":  # which imports nothing of ours
                assert DEPTH.get(own, -1) <= DEPTH.get(other, 99), f"{path} imports {target}"
    graphlib.TopologicalSorter(graph).prepare()


def test_one_module_holds_the_private_torch_apis():
    def paths(node):
        if isinstance(node, ast.ImportFrom) and not node.level:
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute | ast.alias) else []

    private = re.compile(r"torch(\.\w+)*\._(?!_)")
    users = {
        path.name
        for path in ROOT.rglob("*.py")
        if re.search(r"torch[\w.]*(\.| import .*\b)_(?!_)", source := path.read_text())
        and any(private.match(own) for node in ast.walk(ast.parse(source)) for own in paths(node))
    }
    assert users == {"torch_internals.py"}


def test_a_missing_private_api_fails_only_the_feature_that_needs_it():
    missing = torch_internals._find("_C._no_such_function", "PD-SGD")
    with pytest.raises(RuntimeError, match=r"PD-SGD needs torch\._C\._no_such_function"):
        missing()
    assert not [
        name for name, found in vars(torch_internals).items() if type(found) is type(missing)
    ]
