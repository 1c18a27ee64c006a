"""Attaching to the real packages, and letting go."""

import pickle
import pkgutil
import re
import socket
import sys
import types
import warnings
from pathlib import Path

import pytest
import renderers.client
from conversation import TURNS, assert_exact_routing
from installed import BEFORE_0_4, HAS_LEGACY_RENDERER_CLIENT, RENDERERS, VERIFIERS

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


def test_a_refused_call_keeps_the_earlier_installation(monkeypatch):
    names = install()
    wrapped = functions(names)
    monkeypatch.setitem(sys.modules, "httpx_aiohttp", None)
    with pytest.raises(ImportError, match="httpx-aiohttp"):
        install(transport="aiohttp")
    monkeypatch.setattr("verifiers.v1.graph.prepare_turn", None)
    with pytest.raises(UnsupportedVersionError, match="self-test"):
        install(layout=MoeLayout(2, 2, 8))
    assert functions(names) == wrapped


def test_every_hook_fits():
    uninstall()
    with warnings.catch_warnings(action="error"):
        names = install(transport="aiohttp")
    assert [name.rpartition(".")[2] for name in names[:6]] == [
        *("parse_generate_response", "generate", "response_from_generate", "get_response"),
        *("_commit_turn", "_attribute_routed_experts"),
    ]
    assert len(names) == 7 + 6 * BEFORE_0_4 + HAS_LEGACY_RENDERER_CLIENT


async def test_installing_needs_no_network_and_works_inside_an_event_loop(monkeypatch):
    uninstall()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", None)
        assert "verifiers.v1.graph._attribute_routed_experts" in install()


def test_wrapped_functions_still_pickle():
    assert pickle.loads(pickle.dumps(renderers.client.generate)) is renderers.client.generate


def test_the_manual_names_every_wrapped_function():
    manual = MANUAL.read_text()
    assert [name for name in install(transport="aiohttp") if name.rpartition(".")[2] not in manual] == []


async def test_the_manuals_examples(new_conversation):
    chat = new_conversation()
    await chat.say(*TURNS)
    names = {"trace": chat.trace}
    for code in re.findall(r"<!-- needs: verifiers -->\n```python\n(.*?)```", MANUAL.read_text(), re.S):
        uninstall()
        exec(code, names)
        assert hasattr(renderers.client.generate, "__wrapped__") == ("install(" in code)
    assert [len(sample) for sample in names["samples"]] == [len(chat.trace.branches[0].token_ids)]


def test_the_manual_lists_this_version():
    assert f"{VERIFIERS}/{RENDERERS}" in MANUAL.with_name("limits.md").read_text()
