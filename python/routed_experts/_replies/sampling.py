"""From one choice to a `Sample`: its token ids, checked against the caller's, with its routing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._model.errors import AlignmentError
from .._model.sample import Sample
from .._model.token_ids import common_prefix, frozen_token_ids
from .aligning import routing_of
from .choice import count_ids, stated_count

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from .. import _core
    from .._model.options import Options
    from .choice import Choice


def sample_of(
    choice: Choice,
    start: int | None,
    given_prompt: ArrayLike | None,
    required: bool,
    options: Options,
    settings: _core.Options,
) -> Sample:
    prompt = _agreed_prompt(choice, given_prompt)
    if completion_token_ids(choice) is None and not choice.is_aborted(choice.payload()[1]):
        raise AlignmentError(
            f"the reply does not hold the token ids that choice {choice.index} sampled. "
            "Request return_token_ids, or on a stream of SGLang's chat, return_output_ids_in_sglext",
            field="token_ids",
        )
    routing = routing_of(choice, (len(prompt), None, start), required, options, settings)
    if routing is None and (stated := choice.prompt_len()) and stated != len(prompt):
        raise _other_length(stated, len(prompt))
    completion = completion_token_ids(choice)  # only now, since the rows can settle how a stream's ids are read
    tokens = prompt if completion is None else np.concatenate([prompt, completion])
    tokens = tokens[: options.get("max_seq_len")]
    if routing is not None and routing.start > len(tokens):  # the window ends before the first row
        routing = type(routing)(shape=routing.shape, data=b"", dtype=routing.dtype, start=len(tokens))
    return Sample(tokens, routing)


def prompt_token_ids(choice: Choice) -> NDArray[np.int32] | None:
    found = choice.prompt_ids()
    return None if found is None else frozen_token_ids(found[1], found[0])


def completion_token_ids(choice: Choice) -> NDArray[np.int32] | None:
    found = choice.completion_ids()
    if found is None:
        found = choice.output_ids()
        stated = stated_count(choice.fields, "meta_info", "completion_tokens")
        if found is None or stated not in (None, count_ids(*found)):
            return None
    return frozen_token_ids(found[1], found[0])


def _agreed_prompt(choice: Choice, given_prompt: ArrayLike | None) -> NDArray[np.int32]:
    own = prompt_token_ids(choice)
    if given_prompt is None:
        if own is None:
            raise AlignmentError(
                f"the reply does not hold the token ids of choice {choice.index}'s prompt",
                field="prompt_token_ids",
                remedy="prompt_token_ids",
            )
        return own
    given = frozen_token_ids(given_prompt, "prompt_token_ids")
    if own is None:
        # A longer prompt than the reply states can be right, and the rows will show it. A shorter one cannot.
        if (stated := choice.prompt_len() or 0) > len(given):
            raise _other_length(stated, len(given))
        return given
    position = common_prefix(own, given)
    if position < min(len(own), len(given)):
        expected, got = int(own[position]), int(given[position])
        raise AlignmentError(
            f"prompt_token_ids: the server ran token {expected} at position {position}, but {got} was given",
            field="prompt_token_ids",
            expected=expected,
            got=got,
            position=position,
        )
    if len(own) != len(given):
        raise _other_length(len(own), len(given), position)
    return own


def _other_length(stated: int, given: int, position: int | None = None) -> AlignmentError:
    return AlignmentError(
        f"prompt_token_ids: the reply states {stated} prompt tokens, but {given} were given",
        field="prompt_token_ids",
        expected=stated,
        got=given,
        position=position,
    )
