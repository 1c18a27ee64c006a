"""Changes that a later release might bring, made to the installed one."""

import inspect
import json
import pkgutil
import re
import warnings

import numpy as np
import pytest
import renderers.client
from conversation import TURNS, assert_exact_routing, assert_turn_fails_cleanly, node_arrays, serve_form
from engine import FORMS
from installed import BEFORE_0_4
from verifiers.v1 import graph
from verifiers.v1.clients import train

import verifiers
from routed_experts import MoeLayout
from routed_experts.verifiers import UnsupportedVersionError, install, uninstall

ROWS_HOOK = "verifiers.v1.graph._attribute_routed_experts"


@pytest.fixture(autouse=True)
def drop_in(monkeypatch):
    """Each test changes the bare package, and the hooks are gone before its changes are undone."""
    uninstall()
    yield
    uninstall()


@pytest.fixture
def edit(monkeypatch):
    def replace_in_source(function, old, new):
        module, source = inspect.getmodule(function), inspect.getsource(function)
        assert old in source
        monkeypatch.setattr(module, function.__name__, function)  # so that it is put back
        exec("from __future__ import annotations\n" + source.replace(old, new), vars(module))

    return replace_in_source


@pytest.fixture
def rename_rows_function(monkeypatch, edit):
    monkeypatch.setattr(graph, "_attach_routing", graph._attribute_routed_experts, raising=False)
    monkeypatch.delattr(graph, "_attribute_routed_experts")
    edit(graph._commit_turn, "_attribute_routed_experts(", "_attach_routing(")


def install_quietly(**arguments):
    with warnings.catch_warnings(action="error"):
        return install(**arguments)


def install_warning_once(about):
    with pytest.warns(RuntimeWarning, match=re.escape(about)) as caught:
        names = install()
    assert len(caught) == 1
    assert install_quietly() == names
    return names


async def assert_rows_are_right(engine, new_conversation):
    chat = new_conversation()
    await chat.say(*TURNS)
    engine.extra_rows = -1
    await assert_turn_fails_cleanly(chat, "AlignmentError", r"expected \d+ rows")
    assert_exact_routing(chat.trace, engine)
    return chat.trace


def assert_refused(about):
    before = renderers.client.generate, graph._commit_turn, train.response_from_generate
    with pytest.raises(UnsupportedVersionError, match=f"verifiers {verifiers.__version__}.*{re.escape(about)}"):
        install()
    assert (renderers.client.generate, graph._commit_turn, train.response_from_generate) == before


async def test_another_version_and_new_arguments(engine, new_conversation, monkeypatch, edit):
    monkeypatch.setattr(verifiers, "__version__", "7.0.0")
    edit(renderers.client.generate, "    model: str,", "    model: str, something_new=None,")
    edit(renderers.client.parse_generate_response, "(raw: bytes)", "(raw, *, strict=False)")
    edit(graph._commit_turn, "response: Response)", "response, something_new=None)")
    edit(graph._attribute_routed_experts, "payload: Any,", "payload, something_new=None,")
    assert ROWS_HOOK in install_quietly()
    await assert_rows_are_right(engine, new_conversation)


@pytest.mark.skipif(BEFORE_0_4, reason="there the trace hook is needed for right rows")
@pytest.mark.usefixtures("rename_rows_function")
@pytest.mark.parametrize(("num_experts", "honours_start"), [(256, True), (512, False)])
@pytest.mark.parametrize("form", FORMS)
async def test_without_the_hook_that_saves_time(engine, new_conversation, form, num_experts, honours_start):
    assert ROWS_HOOK not in install_warning_once(ROWS_HOOK)
    engine.num_experts, engine.honours_start = num_experts, honours_start
    with warnings.catch_warnings(action="error"):
        serve_form(engine, form)
    await assert_rows_are_right(engine, new_conversation)


@pytest.mark.skipif(BEFORE_0_4, reason="there the trace hook is needed for right rows")
@pytest.mark.usefixtures("rename_rows_function")
async def test_without_that_hook_a_layout_still_fixes_the_type(engine, new_conversation):
    engine.form, engine.num_experts = "prime", 8  # so few ids can be uint8 by chance
    with pytest.warns(RuntimeWarning):
        install(layout=MoeLayout(engine.layers, engine.top_k, 512))
    trace = await assert_rows_are_right(engine, new_conversation)
    assert {rows.dtype.name for rows in node_arrays(trace)} == {"uint16"}


@pytest.mark.skipif(not BEFORE_0_4, reason="from 0.4 verifiers replaces the filler rows itself")
@pytest.mark.usefixtures("rename_rows_function")
def test_refused_where_that_hook_is_needed():
    assert_refused(ROWS_HOOK)


async def test_a_hook_that_fits_but_would_shift_the_rows(engine, new_conversation, edit):
    edit(graph._commit_turn, "new_node_ids, path_len, tokens", "new_node_ids, path_len - 1, tokens")
    edit(graph._attribute_routed_experts, "off = path_len -", "off = path_len + 1 -")
    if BEFORE_0_4:
        assert_refused("self-test")
    else:
        assert ROWS_HOOK not in install_warning_once(ROWS_HOOK)
        await assert_rows_are_right(engine, new_conversation)


def test_a_trace_that_gives_wrong_rows_is_refused(monkeypatch):
    branch = pkgutil.resolve_name("verifiers.v1.trace.Branch")
    joined = branch.routed_experts.fget
    monkeypatch.setattr(branch, "routed_experts", property(lambda self: np.roll(joined(self), 1, axis=0)))
    assert_refused("wrong row at position 0")


async def test_without_the_hook_that_decodes_on_a_thread(engine, new_conversation, monkeypatch):
    get_response = train.TrainClient.get_response
    monkeypatch.setattr(train.TrainClient, "get_response", lambda *args, **kwargs: get_response(*args, **kwargs))
    install_warning_once("TrainClient.get_response")
    await assert_rows_are_right(engine, new_conversation)


async def test_without_the_commit_function(engine, new_conversation, monkeypatch):
    commit = graph._commit_turn
    monkeypatch.delattr(graph, "_commit_turn")
    monkeypatch.setattr(graph.PendingTurn, "commit", lambda turn, response, *_: commit(turn, response))
    assert ROWS_HOOK in install_warning_once("_commit_turn")
    await assert_rows_are_right(engine, new_conversation)


def test_a_parser_that_does_more_goes_on_doing_it(monkeypatch):
    def parse_generate_response(raw):
        reply = json.loads(raw)
        reply["choices"][0]["token_ids"] = np.array(reply["choices"][0]["token_ids"])
        return reply

    monkeypatch.setattr(renderers.client, "parse_generate_response", parse_generate_response)
    install_quietly()
    body = b'{"choices":[{"token_ids":[5,6]}],"nvext":{"routed_experts":"AAAA"}}'
    (choice,) = renderers.client.parse_generate_response(body)["choices"]
    assert (type(choice["token_ids"]), choice["routed_experts"]) == (np.ndarray, b"AAAA")


@pytest.mark.parametrize("replacement", [None, lambda other: None], ids=["gone", "changed"])
@pytest.mark.parametrize(
    "name",
    [
        "renderers.client.parse_generate_response",
        "renderers.client.generate",
        "verifiers.v1.clients.train.response_from_generate",
    ],
)
def test_without_a_hook_at_the_wire_nothing_is_patched(monkeypatch, name, replacement):
    monkeypatch.setattr(name, replacement)
    assert_refused(name)


@pytest.mark.skipif(not BEFORE_0_4, reason="there are no legacy clients")
def test_a_legacy_client_that_works_but_does_not_fit_is_refused(monkeypatch):
    names = [name for name in install() if ".v1." not in name and name.startswith("verifiers")]
    uninstall()
    assert len(names) >= 5
    for name in names:
        with monkeypatch.context() as patch:
            patch.setattr(name, lambda other: None)
            assert_refused(name)
