"""An integration uses what anyone else's could: the names that a public module exports."""

import ast
import importlib
from pathlib import Path

import pytest

import harness_replay as hr
from tests.test_public_api import MODULES

FOLDER = Path(hr.__file__).parent / "integrations"
SOURCES = sorted(FOLDER.rglob("*.py"))


def private_names(source):
    tree, modules = ast.parse(source), {}
    used = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
            used += [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "harness_replay.<relative>" if node.level else node.module
            for alias in node.names:
                if (inner := f"{module}.{alias.name}") in MODULES:
                    modules[alias.asname or alias.name] = inner
                else:
                    used.append((module, alias.name))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in modules:
            used.append((modules[ast.unparse(node.value)], node.attr))
    return [f"{module}:{name}" for module, name in used if not is_allowed(module, name)]


def is_allowed(module, name):
    if not module.startswith("harness_replay") or module.startswith("harness_replay.integrations"):
        return True
    return module in MODULES and name in (None, *importlib.import_module(module).__all__)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(FOLDER)))
def test_an_integration_imports_public_names_alone(path):
    assert private_names(path.read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "from harness_replay.session.turn import run_of",
        "from harness_replay.seam.notes import Note",
        "from harness_replay import _tasks",
        "import harness_replay.events.types",
        "import harness_replay as hr\nhr.session.keys",
        "from harness_replay import seam\nseam.history",
        "from ...session import keys",
    ],
)
def test_every_way_to_reach_inside_is_found(source):
    assert private_names(source)
