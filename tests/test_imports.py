"""Imports go one way, and the front ends use only what a user can."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import routed_experts

PACKAGE = Path(routed_experts.__file__).parent
LAYERS = ["_core", "_model", "_replies", "_training", "_files"]
FRONT_ENDS = ["verifiers", "_replay", "torch", "megatron", "trl", "_cli"]
# These know nothing of routing, and a front end may share them.
PLUMBING = ("routed_experts._model.text.", "routed_experts._files.atomic.")
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """Dotted names within the package: a module where one is named, and else the name taken from one."""
    package = module if MODULES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names if base.startswith("routed_experts"))


def folder(name):
    return f"{name}.".split(".")[1]


def test_there_is_no_circle():
    def module_of(name):
        return name if name in MODULES or folder(name) == "_core" else name.rpartition(".")[0]

    order = graphlib.TopologicalSorter({module: set(map(module_of, imported_by(module))) for module in MODULES})
    assert set(order.static_order()) >= MODULES.keys()


def test_each_folder_imports_only_what_it_may():
    public = {*routed_experts.__all__, "__version__"}
    for module in MODULES:
        own, used = folder(module), set(map(folder, imported_by(module)))
        if own in LAYERS:
            assert used <= set(LAYERS[: LAYERS.index(own) + 1]), module
        elif own in FRONT_ENDS:
            used = {folder(name) for name in imported_by(module) if not name.startswith(PLUMBING)}
            assert used <= {*public, own, "verifiers", "_replay", "torch"}, module


def test_importing_loads_no_extra():
    code = "import sys, routed_experts; print(*{'torch', 'pyarrow', 'matplotlib', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
