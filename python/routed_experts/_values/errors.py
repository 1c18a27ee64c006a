"""The exceptions, and the advice that Python callers get with them."""

from typing import Any

from .. import _core

# An error's `remedy` is one of these codes. The command has its own text for each, which names flags, not keywords.
ADVICE = {
    "allow_surplus": "If speculative decoding added rows at the end, pass allow_surplus=True",
    "body": "Pass the HTTP response's body, not the response",
    "completion_len": "To say so, pass completion_len=, or request return_token_ids",
    "dense_layers": "LMDeploy marks dense layers so: if this is one, pass a layout= that lists it in dense_layers",
    "fill": "To mark the absent rows as missing, pass on_missing='fill'",
    "from_stream": "Use from_stream or read for that",
    "layout": "To describe the model, pass layout=MoeLayout(layers, top_k, num_experts)",
    "lengths": "To say so, pass prompt_len= and completion_len=, or request return_token_ids",
    "max_seq_len": "To cut the routing, pass the full count and max_seq_len=",
    "one_reply": "Pass the replies one at a time, or give a stream's chunks to from_stream or read",
    "one_stream": "Pass each request's chunks on their own",
    "own_choice": "To go on, pass on_missing='fill', and let the router choose wherever mask is false",
    "prompt_len": "To say so, pass prompt_len=, or request return_token_ids",
    "prompt_token_ids": "Pass the ids that were sent as prompt_token_ids=, or request return_token_ids",
    "read": "Pass its content, or give it to read or aread",
    "start": "If the request skipped the first positions, pass start= with the request's own number",
    "surplus_or_prompt_len": (
        "Either the reply understates its prompt, as SGLang's Kimi K3 chat does: then request its token ids or pass "
        "prompt_len=. Or speculative decoding added rows at the end: only then pass allow_surplus=True"
    ),
    "wider_dtype": "To make room, use dtype='int16'",
}


class RoutingError(ValueError):
    """The base of this package's errors. Raised itself for an option with a bad value.

    `str(error)` is the problem, followed by any advice. The attributes say the same to a program. Each is None
    where it does not apply, and all of them survive pickling.

    Attributes:
        field: The reply's field, or the argument, that the error is about.
        expected: What was needed. Counts are ints.
        got: What came instead.
        position: The position of the token at fault.
        remedy: A code for what may help, such as "layout" or "start", for a front end to put in its own words.
    """

    field: str | None = None
    expected: Any = None
    got: Any = None
    position: int | None = None
    remedy: str | None = None
    _problem: str | None = None

    def __init__(
        self,
        *args: object,
        field: str | None = None,
        expected: Any = None,
        got: Any = None,
        position: int | None = None,
        remedy: str | None = None,
    ) -> None:
        if remedy is not None:
            self._problem = str(args[0])
            args = (f"{self._problem}. {ADVICE[remedy]}",)
        super().__init__(*args)
        self.field, self.expected, self.got, self.position, self.remedy = field, expected, got, position, remedy

    @property
    def problem(self) -> str:
        """The message without its advice."""
        return str(self) if self._problem is None else self._problem


class FormatError(RoutingError):
    """The input is not a reply, a payload, a config or a file that can be read."""


class AlignmentError(RoutingError):
    """The rows do not match the tokens, the layout or each other."""


class MissingRoutingError(RoutingError):
    """Routing that is needed is absent."""


class InvalidRoutingError(RoutingError):
    """An expert id is out of range, or the ids are ones that no router produces."""


class LimitError(RoutingError):
    """The input is past a limit on size or nesting."""


_CLASSES = (RoutingError, FormatError, AlignmentError, MissingRoutingError, InvalidRoutingError, LimitError)
_core.register_errors({error.__name__: error for error in _CLASSES}, ADVICE)
