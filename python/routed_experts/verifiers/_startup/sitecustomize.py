"""Installs the drop-in as soon as this process has imported verifiers.

`routed-experts run` puts this folder first on PYTHONPATH, so every Python process under it runs this file as it
starts. They may be any Python in any environment, so until verifiers is imported this uses only `os` and `sys`.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(_FOLDER))
_SETTINGS = os.environ.get("ROUTED_EXPERTS_RUN")


class _Finder:
    """Lets the other finders find verifiers, and wraps the loader that they return."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "verifiers":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                # A plain folder that is called verifiers has no loader, and is not the package.
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Loads verifiers with its real loader, and then installs the drop-in."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _install()


def _install() -> None:
    import json

    settings = json.loads(_SETTINGS or "")
    try:
        _make_importable()
        from routed_experts import MoeLayout
        from routed_experts.verifiers import install

        install(layout=settings["layout"] and MoeLayout(**settings["layout"]), transport=settings["transport"])
    except ImportError as error:
        # Programs catch an ImportError from `import verifiers`, and would go on as if verifiers were absent.
        raise RuntimeError(f"routed-experts run cannot install the drop-in in {sys.executable}: {error}") from error


def _make_importable() -> None:
    """If this environment lacks routed-experts, imports the launcher's copy, without adding its folder to the path."""
    from importlib import machinery, util

    if "routed_experts" in sys.modules or util.find_spec("routed_experts") is not None:
        return
    spec = machinery.PathFinder.find_spec("routed_experts", [os.path.dirname(_PACKAGE_FOLDER)])
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = package = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(package)
        except BaseException:
            del sys.modules[spec.name]
            raise


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first sitecustomize on its path, so the one that this file hides is run from here."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    if _SETTINGS:
        sys.meta_path.insert(0, _Finder())
        if "verifiers" in sys.modules:  # a .pth file imported it
            _install()
    _run_hidden_sitecustomize()
