"""Attaching to the real packages, and letting go."""

import pickle
import pkgutil
import re
import sys
import types
from pathlib import Path

import pytest
import renderers.client
from conversation import assert_exact_routing

import verifiers
from routed_experts import MoeLayout
from routed_experts.verifiers import UnsupportedVersionError, install, uninstall

MANUAL = Path(__file__).parents[3] / "docs" / "verifiers.md"


def functions(names):
    return [pkgutil.resolve_name(name) for name in names]


def every_upstream_function():
    modules = [module for name, module in sys.modules.items() if name.startswith(("verifiers", "renderers"))]
    owners = [*modules, *(value for module in modules for value in vars(module).values() if isinstance(value, type))]
    return {
        (id(owner), name): value
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, types.FunctionType)
    }


def test_installing_twice_wraps_once():
    names = install()
    wrapped = functions(names)
    assert install() == names
    assert functions(names) == wrapped
    uninstall()
    assert functions(names) == [function.__wrapped__ for function in wrapped]


def test_uninstall_restores_everything():
    uninstall()
    before = every_upstream_function()
    install(transport="aiohttp")
    install(layout=MoeLayout(2, 2, 8))
    assert every_upstream_function() != before
    uninstall()
    uninstall()
    assert every_upstream_function() == before


async def test_new_arguments_replace_the_old(engine, new_conversation):
    install(layout=MoeLayout(99, 9, 9))
    install(layout=MoeLayout(engine.layers, engine.top_k, engine.num_experts))
    engine.form = "sglang"
    chat = new_conversation()
    await chat.say("Hello")
    assert_exact_routing(chat.trace, engine)


def test_names_imported_before_or_after_follow(monkeypatch):
    def importer(name):
        module = types.ModuleType(name)
        module.generate = renderers.client.generate
        monkeypatch.setitem(sys.modules, name, module)
        return module

    uninstall()
    original, early = renderers.client.generate, importer("early")
    install()
    late = importer("late")
    assert early.generate is late.generate is not original
    uninstall()
    assert early.generate is late.generate is original


@pytest.mark.parametrize("fault", ["changed", "gone"])
def test_any_unknown_function_patches_nothing(monkeypatch, fault):
    names = install(transport="aiohttp")
    uninstall()
    for name in names:
        owner, _, attribute = name.rpartition(".")
        with monkeypatch.context() as patch:
            patch.setattr(pkgutil.resolve_name(owner), attribute, (lambda other: None) if fault == "changed" else None)
            before = functions(names)
            with pytest.raises(UnsupportedVersionError, match=re.escape(name)):
                install(transport="aiohttp")
            assert functions(names) == before


def test_a_refused_call_keeps_the_earlier_installation(monkeypatch):
    names = install()
    wrapped = functions(names)
    monkeypatch.setitem(sys.modules, "httpx_aiohttp", None)
    with pytest.raises(ImportError, match="httpx-aiohttp"):
        install(transport="aiohttp")
    monkeypatch.setattr(verifiers, "__version__", "0.5.0")
    with pytest.raises(UnsupportedVersionError):
        install()
    assert functions(names) == wrapped


def test_wrapped_functions_still_pickle():
    assert pickle.loads(pickle.dumps(renderers.client.generate)) is renderers.client.generate


def test_the_manual_names_every_wrapped_function():
    manual = MANUAL.read_text()
    assert [name for name in install(transport="aiohttp") if name.rpartition(".")[2] not in manual] == []


@pytest.mark.parametrize(
    "code", re.findall(r"<!-- needs: verifiers -->\n```python\n(.*?)```", MANUAL.read_text(), re.S)
)
def test_the_manuals_examples_install_it(code):
    uninstall()
    exec(code, {})
    assert hasattr(renderers.client.generate, "__wrapped__")
