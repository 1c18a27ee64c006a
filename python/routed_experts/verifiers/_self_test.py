"""Plays three turns with known routing into a trace of the installed verifiers. It needs no server or tokenizer."""

from base64 import b64encode
from importlib import import_module
from typing import Any

import numpy as np

from ._generate import START_KEY
from ._trace import GRAPH
from ._v1 import CLIENT

_USER_TOKENS = 3
_OPENING_TOKENS = 2  # the end of the prompt, which opens the assistant's message
_COMPLETION_TOKENS = 4
_TURN_TOKENS = _USER_TOKENS + _OPENING_TOKENS + _COMPLETION_TOKENS

# Each turn's id type and start. The first turn asks for every row, the second for only the new ones, and the third for
# every row again. From the row that replaces the first turn's filler, the ids are too large for uint8.
_TURNS = (("uint8", 0), ("uint16", _TURN_TOKENS - 1), ("uint16", 0))
_TOKEN_IDS = list(range(100, 100 + len(_TURNS) * _TURN_TOKENS))
_ROWS = np.arange(len(_TOKEN_IDS) * 3 * 2).reshape(-1, 3, 2)
_ROWS[_TURN_TOKENS - 1 :] += 256


def failure() -> str | None:
    """Tests the hooks that are attached now. Returns what went wrong, or None if every row was always right."""
    try:
        return _play()
    except Exception as error:  # code of an unknown version can fail in any way
        return repr(error)


def _play() -> str | None:
    v1, client, graph = map(import_module, ("verifiers.v1", CLIENT, GRAPH))
    trace = v1.Trace.model_construct()  # skips validation, since the required fields differ between versions
    messages = []
    for number, (dtype, start) in enumerate(_TURNS, 1):
        messages.append(v1.UserMessage(content=f"Question {number}"))
        response = client.response_from_generate(_result(number, dtype, start), "self-test")
        graph.prepare_turn(trace, list(messages)).commit(response)
        messages.append(response.message)

        end = number * _TURN_TOKENS
        (branch,) = trace.branches
        if list(branch.token_ids) != _TOKEN_IDS[:end] or np.shape(branch.routed_experts) != _ROWS[:end].shape:
            return f"turn {number} left the branch without a row for each token"
        # The model has not run the last token yet, so its row is filler.
        wrong = np.flatnonzero((branch.routed_experts[:-1] != _ROWS[: end - 1]).any(axis=(1, 2)))
        if len(wrong):
            return f"turn {number} left a wrong row at position {wrong[0]}"
    return None


def _result(turns: int, dtype: str, start: int) -> dict[str, Any]:
    """What `generate` returns for turn number `turns`, counting from 1."""
    end = turns * _TURN_TOKENS
    prompt_ids = _TOKEN_IDS[: end - _COMPLETION_TOKENS]
    roles = (["user", "assistant"] * turns)[:-1]
    sizes = {"user": _USER_TOKENS, "assistant": _OPENING_TOKENS + _COMPLETION_TOKENS}
    message_of_token = [index for index, role in enumerate(roles) for _ in range(sizes[role])] + [-1] * _OPENING_TOKENS
    rows = _ROWS[start : end - 1].astype(dtype)
    return {
        "request_id": f"self-test-{turns}",
        "prompt_ids": prompt_ids,
        "prompt_attribution": import_module("renderers.base").RenderedTokens(
            token_ids=prompt_ids, message_indices=message_of_token, message_roles=roles
        ),
        "completion_ids": _TOKEN_IDS[len(prompt_ids) : end],
        "completion_logprobs": [-0.5] * _COMPLETION_TOKENS,
        "content": f"Answer {turns}",
        "reasoning_content": None,
        "tool_calls": [],
        "finish_reason": "stop",
        "routed_experts": {"data": b64encode(rows.tobytes()).decode(), "shape": list(rows.shape), "dtype": dtype},
        START_KEY: start,
    }
