"""From a `Choice` to a `Sample`: its token ids and logprobs, joined with its routing."""

from collections.abc import Iterable
from copy import copy

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._values.errors import AlignmentError, FormatError
from .._values.parts import Parts, cut
from .._values.sample import Sample, adopt
from .._values.token_ids import common_prefix, token_id_bytes, token_mismatch
from .decoding import resolve_stream_mode, routing_of, shared_routing_of
from .find import Choice, id_bytes
from .logprobs import join_logprobs


def sample_of(
    choice: Choice, start: int | None, given_prompt: ArrayLike | None, required: bool, options: _core.Options
) -> Sample:
    choice, prompt = _with_prompt(choice, start, given_prompt, options)
    routing = routing_of(choice, (len(prompt) // 4, None, start), required, options)
    return _sample(choice, prompt, () if routing is None else (routing,), options)


def samples_of(
    choices: Iterable[Choice], start: int | None, given_prompt: ArrayLike | None, required: bool, options: _core.Options
) -> list[Sample]:
    found = [_with_prompt(choice, start, given_prompt, options) for choice in choices]
    counted = [(choice, (len(prompt) // 4, None, start)) for choice, prompt in found]
    routings = shared_routing_of(counted, required, options)
    return [_sample(choice, prompt, parts, options) for (choice, prompt), parts in zip(found, routings, strict=True)]


def completion_bytes(choice: Choice) -> bytes | None:
    """The sampled ids as int32, if the reply holds them all."""
    if isinstance(choice.completion_len, FormatError):
        raise copy(choice.completion_len)
    return id_bytes(choice.completion_ids)


def logprob_bytes(choice: Choice, completion: bytes, prompt_len: int | None) -> bytes | None:
    """One float32 for each sampled token. `completion` is their ids, or empty if those are unknown."""
    joined = join_logprobs(choice.logprobs, completion)
    if joined is None:
        return None
    assert not isinstance(choice.completion_len, FormatError)  # `completion_bytes` has raised it
    first = _core.match_logprobs(joined.token_ids, completion, (prompt_len, choice.completion_len), choice.number)
    return joined.values[4 * first :]


def _with_prompt(
    choice: Choice, start: int | None, given_prompt: ArrayLike | None, options: _core.Options
) -> tuple[Choice, bytes]:
    """The choice, once it is known to hold its sampled ids, and its prompt's ids as int32."""
    prompt = id_bytes(choice.prompt_ids)
    if given_prompt is not None:
        prompt = _checked_prompt(token_id_bytes(given_prompt, "prompt_token_ids"), prompt, choice)
    elif prompt is None:
        raise _no_ids(choice, "the token ids of choice {}'s prompt", "prompt_token_ids")
    if choice.if_incremental:
        choice = resolve_stream_mode(choice, (len(prompt) // 4, None, start), options)
    if choice.completion_len != 0 and choice.completion_ids is None and completion_bytes(choice) is None:
        raise _no_ids(choice, "the token ids that choice {} sampled", "token_ids")
    return choice, prompt


def _sample(choice: Choice, prompt: bytes, parts: Parts, options: _core.Options) -> Sample:
    completion, prompt_len = completion_bytes(choice) or b"", len(prompt) // 4
    if not parts and (stated := choice.own_prompt_len) and stated != prompt_len:
        raise _other_length(stated, prompt_len)
    try:
        logprobs = logprob_bytes(choice, completion, prompt_len)
    except AlignmentError as error:
        if error.position is not None:  # they name another token, so they or the token ids are wrong
            raise
        logprobs = None  # a wrong count, which SGLang's chat streams really send
    tokens = np.frombuffer(prompt + completion, np.int32)
    if (end := options.max_seq_len) is not None:
        tokens, prompt_len = tokens[:end], min(prompt_len, end)
        logprobs = logprobs and logprobs[: 4 * (end - prompt_len)]
        if parts and parts[0].start > end:  # the window ends before the first row
            parts = cut(parts, end)
    return adopt(tokens, parts, prompt_len, logprobs)


def _checked_prompt(given: bytes, own: bytes | None, choice: Choice) -> bytes:
    # A longer prompt than the reply counts can be right, and the rows will show it. A shorter one cannot.
    if own is None and (stated := choice.own_prompt_len or 0) > len(given) // 4:
        raise _other_length(stated, len(given) // 4)
    if own is None or own == given:
        return given
    ran, got = np.frombuffer(own, np.int32), np.frombuffer(given, np.int32)
    position = common_prefix(ran, got)
    if position == min(len(ran), len(got)):
        raise _other_length(len(ran), len(got), position)
    cause = "The server ran another prompt than the one given"
    raise token_mismatch("prompt_token_ids", expected=ran[position], got=got[position], position=position, cause=cause)


def _no_ids(choice: Choice, what: str, field: str) -> AlignmentError:
    problem = f"the reply does not hold {what.format(choice.number)}"
    if field == "token_ids" and choice.if_incremental:
        problem += ". Its stream is ambiguous: each chunk may repeat the one before, or hold new tokens that look so"
    elif choice.completion_ids is None:
        aborted = "The server aborted it. " if choice.state == "aborted" else ""
        problem += (
            f". {aborted}Either the request lacks return_token_ids (on a stream of SGLang's chat, "
            "return_output_ids_in_sglext), or it sets include_reasoning=false, with which vLLM hides them. "
            "vLLM's /v1/responses never sends them: use chat or /inference/v1/generate"
        )
    return AlignmentError(problem, field=field, remedy=field if field == "prompt_token_ids" else None)


def _other_length(stated: int, given: int, position: int | None = None) -> AlignmentError:
    problem = f"prompt_token_ids: the reply states {stated} prompt tokens, but {given} were given"
    return AlignmentError(problem, field="prompt_token_ids", expected=stated, got=given, position=position)
