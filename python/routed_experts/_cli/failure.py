"""Errors as one line, in the command's own terms."""

import sys
from contextlib import suppress

from routed_experts import RoutingError

from .terminal import say

FOUND_PROBLEMS = 1
FAILED = 2
FAILURES = (RoutingError, OSError, MemoryError)

# By `RoutingError.remedy`. None is for advice on calling Python, which a user of the command cannot follow.
ADVICE = {
    "allow_surplus": "If speculative decoding added rows at the end, pass --allow-surplus",
    "body": "Save the HTTP response's body alone",
    "completion_len": "To say so, pass --completion-len",
    "dense_layers": "LMDeploy marks dense layers so: if this is one, pass the model's --config",
    "fill": "To mark the absent rows as missing, pass --on-missing fill",
    "from_stream": None,
    "layout": "To describe the model, pass --config CONFIG or --layout L,K,E",
    "lengths": "To say so, pass --prompt-len and --completion-len",
    "max_seq_len": "To cut the routing, pass --max-seq-len",
    "one_reply": "Save one reply on each line, or all of them in one list",
    "one_stream": "Save each request's events on their own, ending with data: [DONE]",
    "own_choice": None,
    "prompt_len": "To say so, pass --prompt-len",
    "prompt_token_ids": "Request return_token_ids",
    "read": None,
    "start": "If the request skipped the first positions, pass --start with the request's own number",
    "surplus_or_prompt_len": (
        "Either the reply understates its prompt, as SGLang's Kimi K3 chat does: then request its token ids or pass "
        "--prompt-len. Or speculative decoding added rows at the end: only then pass --allow-surplus"
    ),
    "wider_dtype": None,
}


def describe(error: BaseException, label: str | None = None) -> str:
    """`label` names the input that the error is about."""
    if isinstance(error, RoutingError):
        message = ". ".join(filter(None, [error.problem, ADVICE.get(error.remedy or "")]))
    elif isinstance(error, OSError) and error.strerror:
        message, label = error.strerror, label or error.filename
    else:
        message = str(error) or "out of memory"
    message = " ".join(message.splitlines())
    return f"{label}: {message}" if label else message


def complain(message: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):  # the exit code is all that is left to report with
            say(f"routed-experts: {message}", sys.stderr)
