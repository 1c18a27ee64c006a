"""A reply that has been read once, and can be asked for each of its choices."""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .._payloads.sources import to_source
from .._values.layout import MoeLayout
from .._values.options import DecodeKeywords, Pad
from .._values.routing import RoutedExperts
from .._values.sample import Sample
from .decoding import has_routing, resolve_stream_mode, routing_of
from .find import Choice, Choices, id_bytes, pick
from .places import PROMPT_PAYLOAD
from .samples import completion_bytes, logprob_bytes, sample_of, samples_of

# SGLang's text needs a layout to be recognised. Any text fits this one, which is enough to name its form.
_ANY_SHAPE = _core.Options(layout=MoeLayout(1, 1, 1))


class ChoiceKeywords(TypedDict, total=False):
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

    def __init__(self, choices: Choices, json: Callable[[], Any], options: _core.Options) -> None:
        """Not for callers: `read` makes a `Reply`. `options` are the ones that it was read with."""
        self._choices, self._json, self._options = choices, json, options

    @property
    def choices(self) -> tuple[int, ...]:
        """The `index` of each choice, in ascending order."""
        return tuple(sorted(self._choices))

    def routing(
        self,
        choice: int = 0,
        *,
        start: int | None = None,
        prompt_len: int | None = None,
        completion_len: int | None = None,
        required: bool = False,
        **options: Unpack[ChoiceKeywords],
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
        given = (prompt_len, completion_len, start)
        return routing_of(pick(self._choices, choice), given, required, self._with(options))

    def sample(
        self,
        choice: int = 0,
        *,
        start: int | None = None,
        prompt_token_ids: ArrayLike | None = None,
        required: bool = False,
        **options: Unpack[ChoiceKeywords],
    ) -> Sample:
        """One choice's token ids, prompt and completion, with its routing and its logprobs.

        Args:
            choice: The `index` of the choice.
            start: The first position that the request asked for.
            prompt_token_ids: The whole prompt, where the reply does not repeat it. If it does, the two must agree.
            required: Whether a reply without routing is an error.
            **options: As for `routing`. `max_seq_len` cuts the tokens too.

        Returns:
            A `Sample`. Its `routing` is None if the choice has none, and so are its `logprobs` if the choice has none,
            or not one for each token.

        Raises:
            AlignmentError: Token ids are absent, or disagree with the given prompt, the rows or the logprobs.
            RoutingError: Any other error of `routing`.
        """
        return sample_of(pick(self._choices, choice), start, prompt_token_ids, required, self._with(options))

    def samples(
        self,
        *,
        start: int | None = None,
        prompt_token_ids: ArrayLike | None = None,
        required: bool = False,
        **options: Unpack[ChoiceKeywords],
    ) -> list[Sample]:
        """Every choice's `sample`, in the order of `choices`. The keywords and the errors are those of `sample`.

        Rows that the choices have in common, such as their prompt's, are held once, as after `share_prefixes`.
        """
        choices = [pick(self._choices, index) for index in self.choices]
        return samples_of(choices, start, prompt_token_ids, required, self._with(options))

    def prompt_token_ids(self, choice: int = 0) -> NDArray[np.int32] | None:
        """The ids of the choice's prompt as a read-only array, or None if the reply does not hold them."""
        return _as_array(id_bytes(pick(self._choices, choice).prompt_ids))

    def completion_token_ids(self, choice: int = 0) -> NDArray[np.int32] | None:
        """The ids that the choice sampled as a read-only array, or None if the reply does not hold them all."""
        return _as_array(completion_bytes(self._resolved(choice)))

    def logprobs(self, choice: int = 0) -> NDArray[np.float32] | None:
        """The server's logprob of each token that the choice sampled, as a read-only array.

        Returns:
            The values as they were sent, with NaN for a null. None if the reply has no logprobs.

        Raises:
            AlignmentError: They cannot be matched to the tokens: their number is wrong, or one names another token.
        """
        found = self._resolved(choice)
        values = logprob_bytes(found, completion_bytes(found) or b"", found.own_prompt_len)
        return None if values is None else np.frombuffer(values, np.float32)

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
        """The parsed reply, with None in place of its routing.

        For a stream, the list of its chunks, without those that a later one repeats.
        """
        return self._json()

    def __repr__(self) -> str:
        return f"Reply(choices={self.choices})"

    def _resolved(self, index: int) -> Choice:
        return resolve_stream_mode(pick(self._choices, index), (None, None, None), self._options)

    def _source(self, index: int) -> _core.Source | None:
        choice = pick(self._choices, index)
        if not has_routing(choice, required=False):
            return None
        options = self._options if self._options.has_layout else _ANY_SHAPE
        if choice.prompt_payload is not None:
            return to_source(choice.prompt_payload, PROMPT_PAYLOAD, options)
        return to_source(choice.payload, choice.field, options)

    def _with(self, options: ChoiceKeywords) -> _core.Options:
        if not options:
            return self._options
        if unknown := options.keys() - ChoiceKeywords.__optional_keys__:
            name = min(unknown)
            hint = ": pass it to read, aread or Reader" if name in DecodeKeywords.__optional_keys__ else ""
            raise TypeError(f"got an unexpected keyword argument {name!r}{hint}")
        return _core.Options(**options, read_with=self._options)


def _as_array(ids: bytes | None) -> NDArray[np.int32] | None:
    return None if ids is None else np.frombuffer(ids, np.int32)
