"""Imports point one way: deployments, flows, tasks, expectations, then the core."""

import ast
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
LAYERS = ["expectations", "tasks", "flows", "deployments", "cli"]  # above the core, in order
LIBRARIES = {"great_expectations": "expectations", "prefect": "tasks"}  # the lowest that may


def height(module):
    package, _, rest = module.partition(".")
    layer = rest.partition(".")[0] if package == "ckptflow" else LIBRARIES.get(package)
    return LAYERS.index(layer) + 1 if layer in LAYERS else 0


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_upward():
    modules = {
        "ckptflow." + ".".join(path.relative_to(top).with_suffix("").parts): path
        for top, folders in ((PROJECT / "ckptflow", ["."]), (PROJECT, LAYERS[:-1]))
        for folder in folders
        for path in (top / folder).rglob("*.py")
    }
    del modules["ckptflow.__main__"]

    upward = [
        (module, name)
        for module, path in modules.items()
        for name in imports(path)
        if height(name) > height(module)
    ]

    assert {height(module) for module in modules} == set(range(len(LAYERS) + 1))
    assert upward == []
