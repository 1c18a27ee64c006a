"""Imports go one way: a folder imports only from the levels above its own."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import routed_experts

PACKAGE = Path(routed_experts.__file__).parent
# Folders on one level do not import each other.
LEVELS = [
    {"_core"},
    {"_values"},
    {"_payloads"},
    {"_replies"},
    {"_turns", "_batches", "_parquet"},
    {"_checks"},
    {""},  # the package's root, which gathers the public names
    {"_replay"},
    {"torch", "megatron", "verifiers"},
    {"trl", "verl"},
    {"_cli"},
    {"__main__"},
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names}
# `Sample.from_row` is public, and only forwards to the reader of rows when it is called.
FORWARDED = ("routed_experts._values.sample", "routed_experts._parquet.row")
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The modules of the package that `module` imports, anywhere in its source."""
    package = module if MODULES[module].name == "__init__.py" else module.rpartition(".")[0]
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{base}.{alias.name}" for alias in node.names):
                names.append(name if name in MODULES or name == "routed_experts._core" else base)
    return {name for name in names if name.split(".")[0] == "routed_experts" and (module, name) != FORWARDED}


def folder(module):
    return f"{module}.".split(".")[1]


def test_there_is_no_circle():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in MODULES})
    assert set(order.static_order()) >= MODULES.keys()


@pytest.mark.parametrize("own", sorted(set(map(folder, MODULES))))
def test_a_folder_imports_only_from_those_above_it(own):
    imports = [(module, used) for module in MODULES if folder(module) == own for used in imported_by(module)]
    assert not [pair for pair in imports if folder(pair[1]) != own and LEVEL_OF[folder(pair[1])] >= LEVEL_OF[own]]


def test_importing_loads_no_extra():
    code = "import sys, routed_experts; print(*{'torch', 'pyarrow', 'matplotlib', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
