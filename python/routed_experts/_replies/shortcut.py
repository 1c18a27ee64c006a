"""A quick way through the commonest replies: one choice from vLLM with its token ids, and SGLang's /generate.

Decoding a short reply takes microseconds, so the general search for its fields would be a good part of the cost.
The shortcut never decides anything. Unless the reply is plain and its rows fit, it leaves it to the general path,
which also words every error.
"""

from typing import Any

from .. import _core
from .._model.errors import AlignmentError, FormatError
from .._model.payload import to_source
from .._model.routing import RoutedExperts, wrap
from .payloads import compose
from .places import PAYLOADS, PROMPT_PAYLOAD

_PAYLOAD = PAYLOADS[0]
_IN_CHOICE, _IN_META_INFO = f"choices[0].{_PAYLOAD}", f"meta_info.{_PAYLOAD}"
_ID_LISTS = (range, list)
_GENERATE_KEYS = frozenset(("text", "output_ids", "meta_info"))


def plain_routing(reply: dict[str, Any], start: int | None, settings: _core.Options) -> RoutedExperts | None:
    """The routing of choice 0, or None if the general path must look."""
    choices = reply.get("choices")
    try:
        if type(choices) is list and len(choices) == 1 and type(choice := choices[0]) is dict:
            payload, completion, index = choice.get(_PAYLOAD), choice.get("token_ids"), choice.get("index")
            prompt = choice.get("prompt_token_ids", reply.get("prompt_token_ids"))
            if payload is None or type(prompt) not in _ID_LISTS or type(completion) not in _ID_LISTS:
                return None
            if not (prompt and completion and type(prompt[0]) is int and type(completion[0]) is int):
                return None
            if index != 0 or type(index) is not int or "error" in reply or reply.get("object") == "error":
                return None
            if "prompt_ids" in choice or PROMPT_PAYLOAD in choice:
                return None
            field, lengths = _IN_CHOICE, (len(prompt), len(completion), start)
            if (prompt_part := reply.get(PROMPT_PAYLOAD)) is not None:
                return compose(prompt_part, payload, field, lengths, settings)
        elif _GENERATE_KEYS.issuperset(reply) and type(meta_info := reply.get("meta_info")) is dict:
            payload, field = meta_info.get(_PAYLOAD), _IN_META_INFO
            lengths = (meta_info.get("prompt_tokens", ""), meta_info.get("completion_tokens", ""), start)
            if payload is None or type(lengths[0]) is not int or type(lengths[1]) is not int:
                return None
        else:
            return None
        return wrap(_core.decode_reply(to_source(payload, field, settings), lengths, settings))
    except (AlignmentError, FormatError):
        return None
