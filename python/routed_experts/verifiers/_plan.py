"""Chooses the hooks by how the installed verifiers behaves. Its version number only goes into messages."""

from importlib import import_module
from itertools import combinations
from typing import NoReturn

from routed_experts import MoeLayout

from . import _generate, _legacy, _parse, _self_test, _trace, _transport, _v1
from ._hooks import Hook, Patch, UnsupportedVersionError


class Plan:
    """The hooks for one call of `install`. Making a plan imports their modules, and attaches nothing.

    Without a required hook the rows could be wrong, so one that does not fit is an error. Any other hook is left out.
    """

    def __init__(self, layout: MoeLayout | None, transport: str) -> None:
        import_module("verifiers")
        self.settings = layout, transport
        self.left_out: list[str] = []  # the reason for each
        parse = _parse.hook()
        self._v1 = _required([parse, _generate.hook(), _v1.checking_hook(layout)])
        if problem := _parse.why_it_fails(parse):
            _refuse(problem)
        legacy_package = _legacy.find_package()
        self._legacy = [] if legacy_package is None else _required(_legacy.hooks(legacy_package, layout))
        self._threading = self._optional([_v1.threading_hook(layout)])
        self._trace = self._optional([_trace.rows_hook(), _trace.shape_hook()])
        self._transport = self._optional(_transport.hooks(legacy_package)) if transport == "aiohttp" else []

    def tested_hooks(self) -> list[Hook]:
        """Runs the self-test. No hook of an earlier plan may be attached meanwhile."""
        return [*self._v1, *self._threading, *self._passing_trace_hooks(), *self._legacy, *self._transport]

    def _optional(self, hooks: list[Hook]) -> list[Hook]:
        problems = [hook.why_it_does_not_fit() for hook in hooks]
        self.left_out += filter(None, problems)
        return [hook for hook, problem in zip(hooks, problems, strict=True) if problem is None]

    def _passing_trace_hooks(self) -> list[Hook]:
        """Tries all the trace's hooks, then each alone, then none, until the rows come out right."""
        checking = _v1.checking_hook(layout=None)
        failures: list[str] = []
        for count in range(len(self._trace), -1, -1):
            for chosen in combinations(self._trace, count):
                with Patch([checking, *chosen]).attached():
                    failure = _self_test.failure()
                if failure is None:
                    dropped = [hook for hook in self._trace if hook not in chosen]
                    self.left_out += [f"the self-test failed with {hook}: {failures[0]}" for hook in dropped]
                    return list(reversed(chosen))  # in the order in which verifiers calls them
                failures.append(failure)
        _refuse("; ".join([*self.left_out, f"the self-test of {checking} and the trace failed: {failures[0]}"]))


def _required(hooks: list[Hook]) -> list[Hook]:
    for hook in hooks:
        if problem := hook.why_it_does_not_fit():
            _refuse(problem)
    return hooks


def _refuse(problem: str) -> NoReturn:
    raise UnsupportedVersionError(f"cannot make the rows right on {version()}, so nothing was patched: {problem}")


def version() -> str:
    return f"verifiers {getattr(import_module('verifiers'), '__version__', 'of an unknown version')}"
