"""Folds the parsed chunks of a stream into choices, one chunk at a time. How chunks are framed is not known here."""

from typing import Any

from .._model.errors import FormatError
from .._model.fields import NO_FIELDS, Fields, fields_of
from . import places
from .choice import Choice
from .choices import no_such_choice
from .envelope import choice_fields, raise_for_server_error, split_reply
from .streamed_choice import StreamedChoice
from .track import Arrivals, Track

# What a chunk says here holds for every choice.
_REPLY_KEYS = ("object", "output_mode", "usage", "prompt_token_ids", places.PROMPT_PAYLOAD)
# What a chunk says here is about the choice in that chunk, as with Dynamo's `nvext`. SGLang's `sglext` never is.
_CHUNK_KEYS = tuple(key for key in (*places.PAYLOADS, *places.PARTS) if key != "sglext")


class StreamFold:
    """Call `add` with each chunk, `mark_done` at `[DONE]` and then `finish`. It then answers as `Choices` does."""

    def __init__(self) -> None:
        self._reply: dict[str, Any] = {}
        self._outside = Arrivals()
        """Routing that came in no one choice's chunk."""
        self._tracks: dict[int, Track] = {}
        self._is_text = self._is_done = False

    def mark_text(self) -> None:
        """The chunks come as server-sent events, so a stream that lacks `[DONE]` is cut off."""
        self._is_text = True

    def mark_done(self) -> None:
        self._is_done = True

    def add(self, chunk: Any) -> None:
        if self._is_done:
            raise FormatError("expected one stream, got more events after [DONE]", remedy="one_stream")
        if type(chunk) is dict and not chunk:  # a keep-alive
            return
        reply, choices, key = split_reply(chunk)
        for name in _REPLY_KEYS:
            if (value := reply.get(name)) is not None:
                self._reply[name] = value
        outside: Fields = {name: value for name in _CHUNK_KEYS if (value := reply.get(name)) is not None}
        if choices is None and "meta_info" in reply:  # SGLang's /generate: the chunk is the choice
            choices, outside = [reply], NO_FIELDS
        elif outside and len(choices or ()) != 1:
            self._add_outside(outside)
            outside = NO_FIELDS
        if (sglext := reply.get("sglext")) is not None:
            self._add_outside({"sglext": sglext})

        request = reply.get("id") or reply.get("request_id")
        for position, choice in enumerate(choices or ()):
            index, fields = choice_fields(choice, position)
            if not key and fields is not reply:
                raise_for_server_error(fields)
            if (track := self._tracks.get(index)) is None:
                track = self._tracks[index] = Track(index, in_process=key == "outputs")
            track.add(fields, outside, request)

    def finish(self) -> None:
        if not self._tracks:
            raise FormatError("the stream is empty or cut off: it holds no choice", field="choices")
        for track in self._tracks.values():
            if track.has_several_ids and self._outside.count:
                raise track.second_stream()

    def indices(self) -> tuple[int, ...]:
        return tuple(sorted(self._tracks))

    def pick(self, index: int) -> Choice:
        track = self._tracks.get(index)
        if track is None:
            raise no_such_choice(index, len(self._tracks))
        return StreamedChoice(
            self._reply,
            track,
            self._outside,
            first_choice=next(iter(self._tracks)),
            is_alone=index == 0 and len(self._tracks) == 1,
            is_cut=not self._is_done and (self._is_text or track.is_unfinished),
        )

    def _add_outside(self, members: Fields) -> None:
        """A part's members may come in different chunks, as SGLang's routing and token ids do, so they are merged."""
        if found := places.find_payload(members):
            self._outside.add(found)
        for name, value in members.items():
            if name in places.PARTS and (part := fields_of(value)) is not None:
                value = self._reply.get(name, {}) | {key: part[key] for key in part if part[key] is not None}
            elif name in places.PARTS:
                continue
            self._reply[name] = value
