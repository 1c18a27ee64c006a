"""From a `Choice` to arrays. The core checks every count."""

from __future__ import annotations

from copy import copy
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .._payloads.api import recognise
from .._payloads.sources import Payload, to_source
from .._values.errors import AlignmentError, FormatError, LimitError, MissingRoutingError, RoutingError
from .._values.parts import cut
from .._values.routing import RoutedExperts, wrap
from .._values.sample import Sample, adopt
from .._values.token_ids import common_prefix, token_id_bytes
from .find import Choice, Choices
from .logprobs import holds_routing, join_logprobs
from .places import PER_TOKEN_PAYLOAD, PROMPT_PAYLOAD, Found

Claims: TypeAlias = tuple[int | None, int | None, int | None]
"""The caller's `prompt_len`, `completion_len` and `start`."""

_HOW_TO_ENABLE = (
    "Start the server with --enable-return-routed-experts, set return_routed_experts in an SGLang request, "
    "and check that no proxy or router drops the routed_experts field"
)


def routing_of(choice: Choice, claims: Claims, required: bool, options: _core.Options) -> RoutedExperts | None:
    if choice.payload is None and not has_routing(choice, required):
        return None
    if choice.if_incremental:
        choice = settled(choice, claims, options)
    prompt_len, completion_len = _counts(choice, claims)
    has_prompt_ids = choice.prompt_ids is not None
    stated = choice.number, prompt_len, completion_len, has_prompt_ids, choice.may_sum_prompts, choice.chunks
    if choice.prompt_payload is None:
        parts: Any = None, to_source(choice.payload, choice.field, options)
    else:
        _, claimed_completion, _ = claims
        sampled = completion_len if claimed_completion is None else claimed_completion
        parts = recognise(choice.prompt_payload, choice.payload, choice.field, sampled, options)
    return wrap(_core.decode_choice(parts[0], parts[1], stated, claims, options))


def sample_of(
    choice: Choice, start: int | None, given_prompt: ArrayLike | None, required: bool, options: _core.Options
) -> Sample:
    prompt = _agreed_prompt(choice, given_prompt)
    prompt_len = len(prompt) // 4
    claims = (prompt_len, None, start)
    if choice.if_incremental:
        choice = settled(choice, claims, options)
    completion = completion_bytes(choice)
    if completion is None:
        if choice.completion_len != 0:
            raise _no_ids(choice, "the token ids that choice {} sampled", "token_ids")
        completion = b""
    routing = routing_of(choice, claims, required, options)
    if routing is None and (stated := _stated_prompt_len(choice)) and stated != prompt_len:
        raise _other_length(stated, prompt_len)
    try:
        logprobs = logprobs_of(choice, completion, prompt_len)
    except AlignmentError:
        logprobs = None
    tokens = np.frombuffer(prompt + completion, np.int32)
    if (end := options.max_seq_len) is not None:
        tokens, prompt_len = tokens[:end], min(prompt_len, end)
        logprobs = None if logprobs is None else logprobs[: end - prompt_len]
        if routing is not None and routing.start > end:  # the window ends before the first row
            (routing,) = cut((routing,), end)
    return adopt(tokens, routing, prompt_len, logprobs)


def logprobs_of(choice: Choice, completion: bytes | None, prompt_len: int | None = None) -> NDArray[np.float32] | None:
    """`completion` is from `completion_bytes`."""
    joined = join_logprobs(choice.logprobs, completion or b"")
    if joined is None:
        return None
    values, named = joined
    assert not isinstance(choice.completion_len, FormatError)  # `completion_bytes` has raised it
    lengths = _stated_prompt_len(choice) if prompt_len is None else prompt_len, choice.completion_len
    first = _core.match_logprobs(values, named, completion or b"", lengths, choice.number)
    return np.frombuffer(values, np.float32, -1, 4 * first)


def completion_bytes(choice: Choice) -> bytes | None:
    """The sampled ids as int32, if the reply holds them all."""
    if isinstance(choice.completion_len, FormatError):
        raise copy(choice.completion_len)
    return id_bytes(choice.completion_ids)


def id_bytes(found: Found | None) -> bytes | None:
    """Token ids as int32."""
    if found is None:
        return None
    field, ids = found
    return ids.data if type(ids) is _core.TokenIds else token_id_bytes(ids, field)


def has_routing(choice: Choice, required: bool) -> bool:
    """Raises unless it is right to say that the choice has routing, or that it has none."""
    if choice.refusal is not None:
        raise copy(choice.refusal)
    if choice.payload is not None or choice.prompt_payload is not None:
        return True
    number, field = choice.number, choice.field
    if holds_routing(choice.logprobs):
        field = f"{field.rpartition('.')[0]}.logprobs.content[].{PER_TOKEN_PAYLOAD}".lstrip(".")
        raise FormatError(
            f"{field} is Fireworks' form of routing, which is not read: "
            "its documentation does not say which token's forward pass each matrix belongs to",
            field=field,
        )
    if choice.state == "cut off":  # routing comes last, so a cut would hide it
        raise FormatError(f"the stream is cut off: it ends early, with no routing for choice {number}", field=field)
    if not required:
        return False
    problem = {
        "aborted": f"the server aborted choice {number}, so it has no routing",
        "finished": f"the reply has no routing for choice {number}. {_HOW_TO_ENABLE}",
        "not streamed": "the stream has no routing. On vLLM this endpoint does not stream routing: turn streaming "
        f"off, or use /inference/v1/generate. {_HOW_TO_ENABLE}",
    }
    raise MissingRoutingError(problem[choice.state], field=field)


def settled(choice: Choice, claims: Claims, options: _core.Options) -> Choice:
    """Of a stream's two readings, the incremental one holds only if the rows fit it exactly."""
    other = choice.if_incremental
    if other is None or choice.payload is None:
        return choice
    claimed_prompt, _, start = claims
    prompt_len = _stated_prompt_len(choice) if claimed_prompt is None else claimed_prompt
    if prompt_len is None or not isinstance(other.completion_len, int):
        return choice
    source = to_source(choice.payload, choice.field, options)
    return other if _core.fits_exactly(source, (prompt_len, other.completion_len, start)) else choice


def held(choices: Choices, options: _core.Options) -> Choices:
    """Decodes the routing text that the choices borrow from their body, so that the body can be freed."""
    held_prompts: dict[int, Payload] = {}
    for index, choice in choices.items():
        if not isinstance(choice, Choice):
            continue
        prompt, payload = choice.prompt_payload, choice.payload
        if prompt is not None and payload is not None and len(choices) == 1:
            prompt, payload = _held_together([prompt, payload], options)
        else:
            if prompt is not None and id(prompt) not in held_prompts:  # several choices share one
                (held_prompts[id(prompt)],) = _held_together([prompt], options)
            prompt = held_prompts.get(id(prompt))
            (payload,) = (None,) if payload is None else _held_together([payload], options)
        choices[index] = Choice(choice.number, choice.field, payload, prompt, *choice[4:])
    return choices


def _held_together(payloads: list[Payload], options: _core.Options) -> list[Payload]:
    """A payload that cannot be decoded keeps a copy of its text, and raises when its routing is asked for."""
    try:
        if [] not in payloads:  # an empty list takes its shape from the other part, later
            return _core.hold([to_source(payload, PROMPT_PAYLOAD, options) for payload in payloads], options)
    except LimitError:
        raise
    except RoutingError:
        pass
    return list(map(_copied, payloads))


def _copied(payload: Payload) -> Payload:
    if isinstance(payload, dict):
        return {key: _copied(member) for key, member in payload.items()}
    return payload.copy() if isinstance(payload, _core.Text) else payload


def _stated_prompt_len(choice: Choice) -> int | None:
    return choice.prompt_len if isinstance(choice.prompt_len, int) and not choice.may_sum_prompts else None


def _counts(choice: Choice, claims: Claims) -> tuple[int | None, int | None]:
    """The lengths of prompt and completion that the reply states. A claim stands in for a damaged one."""
    claimed_prompt, claimed_completion, _ = claims
    prompt_len, completion_len = choice.prompt_len, choice.completion_len
    if isinstance(prompt_len, FormatError):
        if claimed_prompt is None:
            raise copy(prompt_len)
        prompt_len = None
    if isinstance(completion_len, FormatError):
        if claimed_completion is None:
            raise copy(completion_len)
        completion_len = None
    return prompt_len, completion_len


def _agreed_prompt(choice: Choice, given_prompt: ArrayLike | None) -> bytes:
    own = id_bytes(choice.prompt_ids)
    if given_prompt is None:
        if own is None:
            raise _no_ids(choice, "the token ids of choice {}'s prompt", "prompt_token_ids")
        return own
    given_ids = token_id_bytes(given_prompt, "prompt_token_ids")
    # A longer prompt than the reply states can be right, and the rows will show it. A shorter one cannot.
    if own is None and (stated := _stated_prompt_len(choice) or 0) > len(given_ids) // 4:
        raise _other_length(stated, len(given_ids) // 4)
    if own is None or own == given_ids:
        return given_ids
    ran, given = np.frombuffer(own, np.int32), np.frombuffer(given_ids, np.int32)
    position = common_prefix(ran, given)
    if position == min(len(ran), len(given)):
        raise _other_length(len(ran), len(given), position)
    expected, got = int(ran[position]), int(given[position])
    raise AlignmentError(
        f"prompt_token_ids: the server ran token {expected} at position {position}, but {got} was given",
        field="prompt_token_ids",
        expected=expected,
        got=got,
        position=position,
    )


def _no_ids(choice: Choice, what: str, field: str) -> AlignmentError:
    problem = f"the reply does not hold {what.format(choice.number)}"
    if field == "prompt_token_ids" and choice.completion_ids is not None:
        return AlignmentError(problem, field=field, remedy="prompt_token_ids")
    aborted = "The server aborted it. " if choice.state == "aborted" else ""
    problem += (
        f". {aborted}Either the request lacks return_token_ids (on a stream of SGLang's chat, "
        "return_output_ids_in_sglext), or it sets include_reasoning=false, with which vLLM hides them"
    )
    return AlignmentError(problem, field=field, remedy="prompt_token_ids" if field == "prompt_token_ids" else None)


def _other_length(stated: int, given: int, position: int | None = None) -> AlignmentError:
    return AlignmentError(
        f"prompt_token_ids: the reply states {stated} prompt tokens, but {given} were given",
        field="prompt_token_ids",
        expected=stated,
        got=given,
        position=position,
    )
