"""What the chunks of a stream have said so far about one choice."""

from typing import Any

from .._model.errors import FormatError
from .._model.fields import NO_FIELDS, Fields, fields_of
from .._model.payload import Payload
from . import places
from .choice import count_ids
from .envelope import is_unfinished
from .places import TokenIds, find_ids, find_payload
from .streamed_tokens import StreamedTokens


class Arrivals:
    """The latest routing in one place of a stream, and what is needed to see that earlier chunks had other rows."""

    __slots__ = ("count", "first_start", "latest")

    def __init__(self) -> None:
        self.latest: tuple[str, Payload] | None = None
        self.count = 0
        self.first_start: Any = 0

    def add(self, found: tuple[str, Payload]) -> None:
        if self.count == 0 and isinstance(found[1], dict):
            self.first_start = found[1].get("start") or 0
        self.latest = found
        self.count += 1


class Track:
    """The state of one choice. Only its token ids grow with the number of chunks."""

    def __init__(self, index: int, *, in_process: bool) -> None:
        self.index = index
        self.fields: dict[str, Any] = {}
        """What a whole reply's choice would hold, apart from its routing and `tokens`."""
        self.routing = Arrivals()
        self.tokens: StreamedTokens | None = None
        self.is_finished = self.is_unfinished = False
        self._in_process = in_process
        self._request: Any = None
        self.has_several_ids = False

    def add(self, fields: Fields, outside: Fields, request: Any) -> None:
        """`outside` is the rest of the chunk, if it holds only this choice. `request` is the chunk's request id."""
        meta_info = fields_of(fields.get("meta_info")) or NO_FIELDS
        found = find_payload(fields) or (find_payload(outside) if outside else None)
        new_ids = _find_ids(fields, outside, places.NEW_COMPLETION_IDS)
        count = 0 if new_ids is None else count_ids(*new_ids)
        is_last = (fields.get("finish_reason") or meta_info.get("finish_reason")) is not None

        request = request or meta_info.get("id")
        goes_on = bool(count) or _goes_on(fields, meta_info)
        if request and (goes_on or is_last or found):
            self.has_several_ids |= self._request not in (None, request)
            self._request = request
            # Some proxies give each chunk a new id, which matters only if it could hide other rows.
            if self.has_several_ids and (self.is_finished or found or self.routing.count):
                raise self.second_stream()
        if self.is_finished:
            if self._in_process and is_last and count == len(self.tokens or ()):
                return  # a cumulative output repeats a finished choice while the others go on
            if goes_on or (is_last and found and self.routing.count and not request):
                raise self.second_stream()

        if found:
            self.routing.add(found)
        if new_ids is not None:
            if self.tokens is None:
                self.tokens = StreamedTokens(may_repeat=self._in_process)
            self.tokens.add(new_ids[1])
        self._keep_latest(fields, outside, meta_info)
        self.is_finished |= is_last
        self.is_unfinished = not self.is_finished and is_unfinished(fields)

    def _keep_latest(self, fields: Fields, outside: Fields, meta_info: Fields) -> None:
        held = self.fields
        for key in ("text", "delta"):  # only their presence matters: it tells which endpoint this is
            if fields.get(key) is not None:
                held[key] = ""
        if (prompt := fields.get(places.PROMPT_PAYLOAD)) is not None:
            held[places.PROMPT_PAYLOAD] = prompt
        if fields.get("logprobs") is not None and places.has_per_token_payload(fields):
            held["logprobs"] = {places.PER_TOKEN_PAYLOAD: ""}
        if found := _find_ids(fields, outside, places.PROMPT_IDS):
            held["prompt_token_ids"] = found[1]
        if found := _find_ids(fields, outside, places.WHOLE_COMPLETION_IDS):
            held["completion_ids"] = found[1]
        if meta_info:
            counts = held.setdefault("meta_info", {})
            for key in ("prompt_tokens", "completion_tokens", "finish_reason"):
                if (value := meta_info.get(key)) is not None:
                    counts[key] = value
        if (ids := fields.get("output_ids")) is not None:
            self._add_output_ids(ids, meta_info.get("completion_tokens"))

    def _add_output_ids(self, ids: TokenIds, stated: Any) -> None:
        """A server flag makes SGLang's `output_ids` cumulative or not. The count in `meta_info` tells which."""
        count = count_ids("output_ids", ids)
        held = self.fields.get("output_ids")
        if count == stated:
            self.fields["output_ids"] = ids
            return
        if not isinstance(held, StreamedTokens):
            head, held = held, StreamedTokens(may_repeat=stated is None)
            if head is not None:
                held.add(head)
            self.fields["output_ids"] = held
        if stated is None or len(held) + count == stated:
            held.add(ids)

    def second_stream(self) -> FormatError:
        return FormatError(
            f"expected one stream, got the chunks of several requests: choice {self.index} begins again",
            field="choices",
            remedy="one_stream",
        )


def _find_ids(fields: Fields, outside: Fields, where: places.IdPlaces) -> tuple[str, TokenIds] | None:
    return find_ids(fields, where) or (find_ids(outside, where) if outside else None)


def _goes_on(fields: Fields, meta_info: Fields) -> bool:
    """Whether a chunk carries more of the completion, and is not just an empty choice beside `usage`."""
    delta = fields_of(fields.get("delta")) or NO_FIELDS
    return is_unfinished(fields) and bool(meta_info or fields.get("text") or delta.get("content"))
