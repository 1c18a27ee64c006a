"""Chooses the hooks by how the installed verifiers behaves. Its version number only goes into messages."""

from dataclasses import dataclass
from importlib import import_module
from itertools import combinations
from typing import NoReturn

from routed_experts import MoeLayout

from . import _generate, _legacy, _parse, _self_test, _trace, _transport, _v1
from ._hooks import Hook, Patch, UnsupportedVersionError


@dataclass(frozen=True)
class Plan:
    hooks: list[Hook]
    skipped: list[str]
    """For each hook that is left out, why."""


class Candidates:
    """The hooks that may be attached. Making this imports their modules, and refuses if a needed one does not fit."""

    def __init__(self, layout: MoeLayout | None, transport: str) -> None:
        import_module("verifiers")
        self._layout = layout
        parse = _parse.hook()
        self._wire = [parse, _generate.hook()]
        _require(*self._wire, _v1.checking_hook(layout, as_text=True))
        if problem := _parse.misbehaviour(parse):
            _refuse(problem)
        legacy_package = _legacy.find_package()
        self._legacy = [] if legacy_package is None else _legacy.hooks(legacy_package, layout)
        _require(*self._legacy)
        self._transport = _transport.hooks(legacy_package) if transport == "aiohttp" else []

    def choose(self) -> Plan:
        """Runs the self-test, for which no earlier hook may be attached."""
        skipped: list[str] = []
        rows_hook = _trace.rows_hook()
        in_trace = _passing(_fitting([rows_hook, _trace.shape_hook()], skipped), skipped)
        as_text = rows_hook not in in_trace
        checking = _v1.checking_hook(self._layout, as_text)
        threading = _fitting([_v1.threading_hook(self._layout, as_text)], skipped)
        transport = _fitting(self._transport, skipped)
        return Plan([*self._wire, checking, *threading, *reversed(in_trace), *self._legacy, *transport], skipped)


def _require(*hooks: Hook) -> None:
    for hook in hooks:
        if problem := hook.misfit():
            _refuse(problem)


def _fitting(hooks: list[Hook], skipped: list[str]) -> list[Hook]:
    problems = [hook.misfit() for hook in hooks]
    skipped += filter(None, problems)
    return [hook for hook, problem in zip(hooks, problems, strict=True) if problem is None]


def _passing(hooks: list[Hook], skipped: list[str]) -> list[Hook]:
    """The most of these trace hooks with which the rows come out right. Of two, the earlier is preferred."""
    checking = _v1.checking_hook(None, as_text=False)
    failures: list[str] = []
    for count in range(len(hooks), -1, -1):
        for chosen in combinations(hooks, count):
            with Patch([checking, *chosen]).attached():
                failure = _self_test.failure()
            if failure is None:
                skipped += [f"the self-test failed with {hook}: {failures[0]}" for hook in hooks if hook not in chosen]
                return list(chosen)
            failures.append(failure)
    _refuse("; ".join([*skipped, f"the self-test of {checking} and the trace failed: {failures[0]}"]))


def _refuse(problem: str) -> NoReturn:
    raise UnsupportedVersionError(f"cannot make the rows right on {version()}, so nothing was patched: {problem}")


def version() -> str:
    return f"verifiers {getattr(import_module('verifiers'), '__version__', 'of an unknown version')}"
