"""A reply that has been read once, and can be asked for each of its choices."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from .. import _core
from .._model.layout import MoeLayout
from .._model.options import Options, Pad
from .._model.payload import to_source
from . import places
from .aligning import routing_of
from .sampling import completion_token_ids, prompt_token_ids, sample_of

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from .._model.routing import RoutedExperts
    from .._model.sample import Sample
    from .choices import Choices
    from .fold import StreamFold

# Any text without a shape is whole rows of this layout, which is enough to name its form.
_ANY_SHAPE = _core.Options(layout=MoeLayout(1, 1, 1))


class RoutingOptions(TypedDict, total=False):
    """The options that may differ from one call on a `Reply` to the next."""

    max_seq_len: int | None
    pad: Pad | None
    on_missing: Literal["raise", "fill"]
    allow_surplus: bool


class Reply:
    """A server's reply, whole or streamed, as `read`, `aread` and `Reader.finish` give it.

    Each method can be called again, and for every choice, without parsing the reply again.

    Example:
        >>> choice = {"token_ids": [7, 8], "routed_experts": [[[0, 1]], [[2, 3]]]}
        >>> reply = read({"prompt_token_ids": [6], "choices": [choice]})
        >>> reply.choices, reply.form(), reply.sample().token_ids.tolist()
        ((0,), 'lists', [6, 7, 8])
    """

    __slots__ = ("_choices", "_json", "_options")

    def __init__(self, choices: Choices | StreamFold, json: Callable[[], Any], options: Options) -> None:
        """Not for callers: `read` makes a `Reply`. `options` are the ones that it was read with."""
        self._choices, self._json, self._options = choices, json, options

    @property
    def choices(self) -> tuple[int, ...]:
        """The `index` of each choice, in ascending order."""
        return self._choices.indices()

    def routing(
        self,
        choice: int = 0,
        *,
        start: int | None = None,
        prompt_len: int | None = None,
        completion_len: int | None = None,
        required: bool = False,
        **options: Unpack[RoutingOptions],
    ) -> RoutedExperts | None:
        """One choice's routing, as `from_response` or `from_stream` gives it.

        Args:
            choice: The `index` of the choice.
            start: The first position that the request asked for. By default the reply's echo of it, or else 0.
            prompt_len: The number of prompt tokens, if the reply does not state it.
            completion_len: The number of completion tokens, if the reply does not state it.
            required: Whether a reply without routing is an error.
            **options: `pad`, `on_missing`, `allow_surplus` and `max_seq_len`. If the reply was read with a
                `max_seq_len`, the smaller of the two holds.

        Returns:
            The rows, which end with a filler row for the last token, or None if the choice has no routing.

        Raises:
            RoutingError: As for `from_response`.
        """
        merged, settings = self._settings(options)
        return routing_of(self._choices.pick(choice), (prompt_len, completion_len, start), required, merged, settings)

    def sample(
        self,
        choice: int = 0,
        *,
        start: int | None = None,
        prompt_token_ids: ArrayLike | None = None,
        required: bool = False,
        **options: Unpack[RoutingOptions],
    ) -> Sample:
        """One choice's token ids, prompt and completion, together with its routing.

        Args:
            choice: The `index` of the choice.
            start: The first position that the request asked for.
            prompt_token_ids: The whole prompt, where the reply does not repeat it. If it does, the two must agree.
            required: Whether a reply without routing is an error.
            **options: As for `routing`. `max_seq_len` cuts the tokens too.

        Returns:
            A `Sample`, whose `routing` is None if the choice has none.

        Raises:
            AlignmentError: Token ids are absent, or disagree with the reply or with the rows.
            RoutingError: Any other error of `routing`.
        """
        merged, settings = self._settings(options)
        return sample_of(self._choices.pick(choice), start, prompt_token_ids, required, merged, settings)

    def prompt_token_ids(self, choice: int = 0) -> NDArray[np.int32] | None:
        """The ids of the choice's prompt as a read-only array, or None if the reply does not hold them."""
        return prompt_token_ids(self._choices.pick(choice))

    def completion_token_ids(self, choice: int = 0) -> NDArray[np.int32] | None:
        """The ids that the choice sampled as a read-only array, or None if the reply does not hold them all."""
        return completion_token_ids(self._choices.pick(choice))

    def form(self, choice: int = 0) -> str | None:
        """How the choice's routing was sent.

        Returns:
            "vllm", "sglang", "split", "lists", "prime", "nemo", or "array" from an in-process engine.
            None if the choice has no routing.

        Raises:
            RoutingError: The routing is in no known form, or belongs to another choice.
        """
        source = self._source(choice)
        return None if source is None else source.form

    def wire_dtype(self, choice: int = 0) -> str | None:
        """The type in which the server sent the choice's expert ids, such as "uint8". Otherwise as `form`."""
        source = self._source(choice)
        return None if source is None else source.wire_dtype

    def json(self) -> Any:
        """The parsed reply, with None in place of its routing. For a stream, the list of its chunks."""
        return self._json()

    def __repr__(self) -> str:
        return f"Reply(choices={self.choices})"

    def _source(self, index: int) -> _core.Source | None:
        choice = self._choices.pick(index)
        field, payload = choice.payload()
        if (prompt := choice.prompt_payload()) is not None:
            field, payload = places.PROMPT_PAYLOAD, prompt
        if payload is None or choice.is_aborted(payload):
            choice.explain_absence(required=False)
            return None
        layout = self._options.get("layout")
        return to_source(payload, field, _ANY_SHAPE if layout is None else _core.Options(layout=layout))

    def _settings(self, options: RoutingOptions) -> tuple[Options, _core.Options]:
        if unknown := options.keys() - RoutingOptions.__optional_keys__:
            name = min(unknown)
            hint = ": pass it to read, aread or Reader" if name in Options.__optional_keys__ else ""
            raise TypeError(f"got an unexpected keyword argument {name!r}{hint}")
        merged: Options = {**self._options, **options}
        settings = _core.Options(**merged)
        read_limit, limit = self._options.get("max_seq_len"), merged.get("max_seq_len")
        if read_limit is not None and (limit is None or limit > read_limit):
            merged["max_seq_len"] = read_limit
            settings = _core.Options(**merged)
        return merged, settings
