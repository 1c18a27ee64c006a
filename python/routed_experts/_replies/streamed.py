"""What the chunks of a stream have said so far about one choice."""

from typing import Any, Literal

from .._core import TokenIds
from .._payloads.fields import NO_FIELDS, Fields, fields_of
from .._values.errors import FormatError
from . import places
from .detach import snapshot
from .envelope import is_unfinished, meta_info_of
from .find import count_ids
from .places import NamedValue, look_up

# After this many chunks that each extend the one before, the stream is cumulative beyond doubt.
_SURE_AFTER = 8


class RoutingSeen:
    """Counts the chunks that had routing, to notice if earlier ones held other rows than the last."""

    def __init__(self) -> None:
        self.count, self.field, self.first_start = 0, "", 0

    def add(self, found: NamedValue) -> None:
        self.field, payload = found
        if self.count == 0 and isinstance(payload, dict) and type(start := payload.get("start")) is int:
            self.first_start = min(max(start, 0), 2**48)
        self.count += 1


class _Pieces(list[Any]):
    """The token ids or the logprobs that the chunks brought, with each token counted once."""

    tokens = 0

    def add(self, piece: Any, count: int, total: Any, is_last: bool) -> None:
        """`piece` covers `count` tokens. `total` is the number of tokens so far, if that is known."""
        if count == total:
            # To copy every chunk of a cumulative stream would take quadratic time.
            self[:] = [piece if self.tokens and not is_last else snapshot(piece)]
            self.tokens = count
        elif total is None or self.tokens + count == total:  # any other piece has been counted, or follows a gap
            self.append(snapshot(piece))
            self.tokens += count


class _RepeatEvidence:
    """Tells whether each chunk repeats all earlier tokens, for an in-process engine, whose chunks do not say."""

    def __init__(self) -> None:
        self.may_repeat = True
        """Whether each chunk's ids began with those of the chunk before."""
        self.signs = 0
        """How many of those chunks also added ids, or were the same list again, as new tokens hardly ever do."""
        self._is_loop, self._latest = True, None

    def add(self, ids: Any, earlier: _Pieces) -> None:
        if self.signs >= _SURE_AFTER:
            self.may_repeat = len(ids) >= earlier.tokens
        elif earlier:
            first, before, now = _listed(earlier[0]), _listed(earlier[-1]), _listed(ids)
            is_same_list = ids is self._latest and len(set(now)) > 1
            self.may_repeat = now[: len(before)] == before
            self.signs += is_same_list or 0 < len(before) < len(now)
            self._is_loop = not is_same_list and now[len(first) :] == now[: len(now) - len(first)]
        self._latest = ids

    @property
    def is_convincing(self) -> bool:
        """A model that is stuck in a loop samples new tokens that look like repeats, such as [9] and then [9, 9]."""
        return self.signs > 0 and not self._is_loop


class SampledTokens:
    """A choice's token ids and logprobs. A chunk holds either its new tokens, or all the tokens so far."""

    def __init__(self, *, in_process: bool) -> None:
        self.key, self.ids, self.logprobs = "", _Pieces(), _Pieces()
        self.evidence, self._in_process = _RepeatEvidence(), in_process

    @property
    def is_ambiguous(self) -> bool:
        return self.evidence.may_repeat and len(self.ids) > 1

    def add(self, fields: Fields, new_ids: NamedValue | None, is_last: bool) -> bool:
        """Returns whether the chunk repeats all earlier tokens."""
        meta_info, count, total = meta_info_of(fields), 0, None
        if new_ids is not None:
            self.key, ids, count = "token_ids", new_ids[1], _length(new_ids)
            self.evidence.may_repeat &= self._in_process
        elif (ids := fields.get("output_ids")) is not None and self.key != "token_ids":
            # A server flag makes SGLang's ids cumulative or not. Its count tells which.
            self.key, count, total = "output_ids", _length(("output_ids", ids)), meta_info.get("completion_tokens")
            self.evidence.may_repeat &= total is None
        else:
            ids = None
        if ids is not None:
            if self.evidence.may_repeat:
                self.evidence.add(ids, self.ids)
                total = count if self.evidence.may_repeat and self.evidence.signs >= _SURE_AFTER else None
            self.ids.add(ids, count, total, is_last)

        if logprobs := look_up(fields, places.LOGPROBS):
            field, entries = logprobs
            if field == places.SGLANG_LOGPROBS and hasattr(entries, "__len__"):
                stated = meta_info.get("output_token_logprobs_length", meta_info.get("completion_tokens"))
                self.logprobs.add(logprobs, len(entries), stated, is_last)
            else:
                self.logprobs.add(logprobs, count, total if self._in_process else None, is_last)
        return count == total

    def wanted(self, *, incremental: bool) -> slice:
        """Which pieces make up the completion. `incremental` says how to read chunks that are ambiguous."""
        return slice(-1 if self.is_ambiguous and not incremental else 0, None)


class StreamedChoice:
    """Collects one choice's chunks, and refuses those that belong to a second request."""

    def __init__(self, index: int, *, in_process: bool) -> None:
        self.index, self._in_process = index, in_process
        self.fields: dict[str, Any] = {"index": index}
        """What a whole reply's choice would hold, apart from its sampled ids and logprobs."""
        self.sampled, self.routing = SampledTokens(in_process=in_process), RoutingSeen()
        self.status: Literal["finished", "unfinished", "not stated"] = "not stated"
        self.request_ids: set[str] = set()

    def add(self, fields: Fields, top_level: Fields, request: Any, is_siblings_id: bool) -> bool:
        """Returns whether the chunk repeats all earlier ones. `top_level` is the rest of a chunk with one choice."""
        meta_info = meta_info_of(fields)
        routing = _look_up_both(fields, top_level, places.PAYLOAD)
        new_ids = _look_up_both(fields, top_level, places.NEW_COMPLETION_IDS)
        count = 0 if new_ids is None else _length(new_ids)
        reason = fields.get("finish_reason") or meta_info.get("finish_reason")
        is_last = reason is not None
        has_text = fields.get("text") or (fields_of(fields.get("delta")) or NO_FIELDS).get("content")
        has_output = bool(count or (is_unfinished(fields) and (meta_info or has_text)))

        # SGLang gives each choice its own id, and closes them all under the id of the last one to write.
        if request and (has_output or ((is_last or routing) and not is_siblings_id)):
            self.request_ids.add(str(request))
            # Some proxies give each chunk a new id, which matters only if it could hide other rows.
            if len(self.request_ids) > 1 and (self.status == "finished" or routing or self.routing.count):
                raise self.second_stream()
        if self.status == "finished":
            if self._in_process and is_last and count == len((self.sampled.ids or [()])[-1]):
                return False  # a cumulative output repeats a finished choice while the others go on
            if has_output or (is_last and routing and self.routing.count and not request):
                raise self.second_stream()
        else:
            self.status = "finished" if is_last else "unfinished" if is_unfinished(fields) else "not stated"

        if routing:
            self.routing.add(routing)
            self.fields[places.PAYLOAD_KEYS[0]] = snapshot(routing[1])
        self._keep_latest(fields, top_level, meta_info, reason)
        return self.sampled.add(fields, new_ids, is_last or routing is not None)

    def _keep_latest(self, fields: Fields, top_level: Fields, meta_info: Fields, reason: Any) -> None:
        kept = self.fields
        kept.update((key, "") for key in ("text", "delta") if fields.get(key) is not None)  # they tell the route
        if reason is not None:
            kept["finish_reason"] = snapshot(reason)
        for key in (places.PROMPT_PAYLOAD, places.STORED_ROUTING):
            if fields.get(key) is not None:
                kept[key] = snapshot(fields[key])
        if "prompt_token_ids" not in kept and (found := _look_up_both(fields, top_level, places.PROMPT_IDS)):
            kept["prompt_token_ids"] = snapshot(found[1])
        if found := _look_up_both(fields, top_level, places.WHOLE_COMPLETION_IDS):
            kept["completion_ids"] = snapshot(found[1])
        if meta_info:
            counts = ((key, meta_info.get(key)) for key in ("prompt_tokens", "completion_tokens"))
            kept.setdefault("meta_info", {}).update((key, count) for key, count in counts if count is not None)

    def as_fields(self, *, incremental: bool) -> Fields:
        if not self.sampled.key or "completion_ids" in self.fields:
            return self.fields
        pieces = self.sampled.ids[self.sampled.wanted(incremental=incremental)]
        return {**self.fields, self.sampled.key: [token for piece in pieces for token in _listed(piece)]}

    def second_stream(self) -> FormatError:
        return FormatError(
            f"expected one stream, got the chunks of several requests: choice {self.index} begins again",
            field="choices",
            remedy="one_stream",
        )


def _look_up_both(fields: Fields, top_level: Fields, where: places.Places) -> NamedValue | None:
    return look_up(fields, where) or (look_up(top_level, where) if top_level else None)


def _listed(ids: Any) -> list[Any]:
    return list(memoryview(ids.data).cast("i") if type(ids) is TokenIds else ids)


def _length(found: NamedValue) -> int:
    count = count_ids(found)
    if isinstance(count, FormatError):
        raise count
    return count
