"""The `Choice` that the chunks of a stream add up to."""

from .. import _core
from .._core import Source
from .._model.errors import AlignmentError, FormatError, MissingRoutingError
from .._model.fields import NO_FIELDS, Fields, fields_of
from .._model.payload import Payload
from . import places
from .choice import HOW_TO_ENABLE, Choice
from .doubts import fits_exactly
from .places import TokenIds
from .streamed_tokens import StreamedTokens
from .track import Arrivals, Track


class StreamedChoice(Choice):
    """A choice whose fields were gathered from chunks."""

    __slots__ = ("_first_choice", "_is_cut", "_routing", "_track")

    def __init__(
        self, reply: Fields, track: Track, outside: Arrivals, *, first_choice: int, is_alone: bool, is_cut: bool
    ) -> None:
        fields = dict(track.fields)
        if track.tokens is not None and "completion_ids" not in fields:
            fields["token_ids"] = track.tokens.likely()
        super().__init__(reply, fields, track.index, f"choices[{track.index}].", is_alone)
        self._track, self._first_choice, self._is_cut = track, first_choice, is_cut
        self._routing = track.routing if track.routing.count else outside

    def payload(self) -> tuple[str, Payload | None]:
        if found := self._track.routing.latest:
            return self.name + found[0], found[1]
        return self._payload_outside(self._first_choice)

    def output_ids(self) -> tuple[str, TokenIds] | None:
        ids = self.fields.get("output_ids")
        if not isinstance(ids, StreamedTokens):
            return super().output_ids()
        usage = (fields_of(self.reply.get("usage")) or NO_FIELDS) if self.is_alone else NO_FIELDS
        stated = usage.get("completion_tokens")
        if stated == len(ids) or (stated is None and ids.joined_len() == len(ids)):
            return "output_ids", ids.likely()
        return ("output_ids", ids.joined()) if stated == ids.joined_len() else None

    def match_rows(self, source: Source, start: int | None, prompt_len: int, completion_len: int | None) -> None:
        prompt_len = _core.count(prompt_len, "prompt_len")
        start = None if start is None else _core.count(start, "start")
        tokens = self._track.tokens
        if (
            tokens is not None
            and tokens.is_cumulative
            and "token_ids" in self.fields
            and fits_exactly(source, (prompt_len, tokens.joined_len(), start))
        ):
            self.fields = {**self.fields, "token_ids": tokens.joined()}
        if self._routing.count > 1:
            # The last chunk will do only if it repeats all the rows of the earlier ones.
            count = self.completion_len() if completion_len is None else _core.count(completion_len, "completion_len")
            is_whole = count is None or fits_exactly(source, (prompt_len, count, start))
            if (not is_whole or source.start != self._routing.first_start) and (
                error := self.blame_chunks(source.field)
            ):
                raise error

    def blame_chunks(self, field: str) -> AlignmentError | None:
        count = self._routing.count
        if count < 2:
            return None
        return AlignmentError(
            f"{field}: several chunks of the stream had routing ({count}), and the last one does not hold every row. "
            "Rows from different chunks are not joined, because no server is known to send them so",
            field=field,
            expected=1,
            got=count,
        )

    def explain_absence(self, *, required: bool) -> None:
        super().explain_absence(required=False)
        if self._is_cut:  # routing comes last, so a cut would hide it
            problem = f"the stream is cut off: it ends early, with no routing for choice {self.index}"
            raise FormatError(problem, field=self.name + places.PAYLOADS[0])
        if not required:
            return
        is_openai_route = "delta" in self.fields or "text" in self.fields
        if is_openai_route and "meta_info" not in self.fields and "output_mode" not in self.reply:
            raise MissingRoutingError(
                "the stream has no routing. On vLLM this endpoint does not stream routing: turn streaming off, "
                f"or use /inference/v1/generate. {HOW_TO_ENABLE}",
                field=self.name + places.PAYLOADS[0],
            )
        raise self._no_routing()
