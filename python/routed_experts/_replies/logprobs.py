"""Each spelling of logprobs as two flat arrays: the values, and the token that each one names.

The core's parser has already done this for a body. The rest of this file is for packed and for parsed logprobs.
"""

import math
from base64 import b64decode
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from .._core import Logprobs, TokenIds
from .._payloads.fields import NO_FIELDS, Fields, fields_of
from .._values.errors import AlignmentError
from .places import PER_TOKEN_PAYLOAD, NamedValue

_UNNAMED = -1
_COMPACT_FORMAT = "u32-f32-le-v1"


class FlatLogprobs(NamedTuple):
    values: bytes
    """As float32, with NaN where the server sent no number."""
    token_ids: bytes
    """The token that each entry names as int32, or -1 if it names none."""


def join_logprobs(pieces: Sequence[NamedValue], completion: bytes) -> Logprobs | FlatLogprobs | None:
    """`completion` is the sampled ids as int32, by which some spellings are looked up."""
    if len(pieces) == 1 and isinstance(entries := _entries(pieces[0][1]), (Logprobs, FlatLogprobs)):
        return entries
    values: list[bytes] = []
    named: list[bytes] = []
    done = 0
    for field, piece in pieces:
        entries = _entries(piece)
        if entries is None:
            continue
        if not isinstance(entries, (Logprobs, FlatLogprobs)):
            entries = _flattened(field, entries, memoryview(completion).cast("i")[done:])
        values.append(entries.values)
        named.append(entries.token_ids)
        done += len(entries.values) // 4
    return FlatLogprobs(b"".join(values), b"".join(named)) if values else None


def holds_routing(pieces: Sequence[NamedValue]) -> bool:
    """Whether the logprobs hold routing, as Fireworks sends it."""
    for _, piece in pieces:
        entries = _entries(piece)
        holders = [piece, *entries] if isinstance(entries, (list, tuple)) and entries is not piece else [piece]
        if (type(entries) is Logprobs and entries.has_routing) or any(
            (fields_of(holder) or NO_FIELDS).get(PER_TOKEN_PAYLOAD) is not None for holder in holders
        ):
            return True
    return False


def _entries(piece: Any) -> Any:
    """The list in OpenAI's object around it. Any other spelling is its own list, or an object with `data`."""
    if type(piece) is not dict and (type(piece) is Logprobs or isinstance(piece, (Sequence, np.ndarray))):
        return piece
    fields = fields_of(piece) or NO_FIELDS
    if (entries := fields.get("content")) is None:
        entries = fields.get("token_logprobs")
    return fields if entries is None and fields.get("data") is not None else entries


def _flattened(field: str, entries: Any, sampled: memoryview) -> FlatLogprobs:
    named: Any = None
    try:
        if isinstance(entries, Mapping):
            values, named = _compact(entries, sampled) if field == "compact_logprobs" else (_packed(entries), None)
        elif isinstance(entries, np.ndarray) and entries.ndim == 1 and entries.dtype.kind == "f":
            values = entries
        else:
            tokens = [*sampled[: len(entries)], *[None] * (len(entries) - len(sampled))]
            pairs = list(map(_entry, entries, tokens))
            values, named = [value for value, _ in pairs], [token for _, token in pairs]
        with np.errstate(over="ignore"):  # a double below float32's range is -inf
            values = np.asarray(values, np.float32)
        named = np.full(len(values), _UNNAMED, np.int32) if named is None else np.asarray(named, np.int32)
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise AlignmentError(f"{field}: cannot be matched to the tokens: {error!r}", field=field) from None
    return FlatLogprobs(values.tobytes(), named.tobytes())


def _entry(entry: Any, sampled: int | None) -> tuple[Any, Any]:
    """One entry's value and the token that it names."""
    value, token = entry, None
    if isinstance(entry, (list, tuple)):  # SGLang's [logprob, id, text]
        value, token = [*entry, None, None][:2]
    elif type(entry) is not float and (fields := fields_of(entry)) is not None:
        if "logprob" in fields:
            value, token, text = fields["logprob"], fields.get("token_id"), fields.get("token")
            if token is None and isinstance(text, str) and text.startswith("token_id:") and text[9:].isdecimal():
                token = int(text[9:])
        elif isinstance(entry, Mapping):  # an engine's candidates, by token id
            token = sampled if sampled in entry else next(iter(entry), None)
            candidate = entry.get(token) if token == sampled else None
            value = getattr(candidate, "logprob", candidate.get("logprob") if isinstance(candidate, dict) else None)
    is_number = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    is_id = isinstance(token, Integral) and not isinstance(token, bool) and abs(int(token)) < 2**31
    return value if is_number else math.nan, token if is_id else _UNNAMED


def _packed(fields: Fields) -> Any:
    """prime-rl's base64 of one float32 for each token."""
    values = np.frombuffer(b64decode(fields["data"], validate=True), "<f4")
    shape = fields.get("shape")
    if fields.get("dtype", "float32") != "float32" or (shape is not None and list(shape) != [len(values)]):
        raise ValueError(f"expected float32 of shape [{len(values)}]")
    return values


def _compact(fields: Fields, sampled: memoryview) -> tuple[Any, Any]:
    """prime-rl's base64 of every candidate's id and then every value. `offsets` says where each token's begin."""
    if fields.get("format") != _COMPACT_FORMAT:
        raise ValueError(f"expected the format {_COMPACT_FORMAT}")
    ids, values = np.frombuffer(b64decode(fields["data"], validate=True), "<i4").reshape(2, -1)
    offsets: Any = fields.get("offsets")
    offsets = np.frombuffer(offsets.data, np.int32) if type(offsets) is TokenIds else np.asarray(offsets)
    tokens = len(offsets) - 1
    if not 0 <= tokens <= len(sampled) or offsets[0] != 0 or offsets[-1] != len(ids) or (np.diff(offsets) < 0).any():
        raise ValueError(f"expected offsets from 0 to {len(ids)}, one for each token id and one more")
    owners = np.repeat(np.arange(tokens), np.diff(offsets))
    hits = np.flatnonzero(ids == np.asarray(sampled)[owners])
    found, firsts = np.unique(owners[hits], return_index=True)
    picked, named = np.full(tokens, np.nan, np.float32), np.full(tokens, _UNNAMED)
    named[owners] = ids  # stays only where no candidate is the sampled token
    picked[found], named[found] = values.view("<f4")[hits[firsts]], _UNNAMED
    return picked, named
