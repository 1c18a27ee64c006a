"""The loss mask, the logprobs and the extra values of a trajectory, gathered from its turns."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._values.sample import Sample
from .._values.token_values import TokenValues
from .token_history import TokenHistory


class _Turn(NamedTuple):
    before: _Turn | None
    # The values of earlier turns hold only below this position. From there on, their tokens were replaced.
    kept: int
    values: TokenValues | None


class _History(NamedTuple):
    """One value for each token. It never changes, so forks share it. Turns are only merged when somebody asks."""

    last: _Turn | None = None
    # Where the first turn that came without values began. While that turn remains, the whole is unknown.
    unknown_from: int | None = None

    def with_turn(self, values: TokenValues | None, kept: int) -> _History:
        """The history after a turn that leaves the first `kept` tokens as they were."""
        if values is not None:
            return _History(_Turn(self.last, kept, values), self.unknown_from)
        is_unknown_already = self.unknown_from is not None and self.unknown_from <= kept
        return self if is_unknown_already else _History(self.last, kept)

    def cut(self, end: int) -> _History:
        is_known = self.unknown_from is None or end <= self.unknown_from
        return _History(self.last and _Turn(self.last, end, None), None if is_known else self.unknown_from)

    def merged(self, tokens: int, dtype: DTypeLike) -> NDArray[Any]:
        """Each token's value from the last turn that gave it one other than zero."""
        merged = np.zeros(tokens, dtype)
        bits = merged.view(f"u{merged.itemsize}")  # so that -0.0 counts as a value
        turn, end = self.last, tokens
        while turn is not None:
            if turn.values is not None:
                target = bits[turn.values.zeros : min(end, turn.values.length)]
                np.copyto(target, turn.values.tail[: len(target)].view(bits.dtype), where=target == 0)
            end, turn = min(end, turn.kept), turn.before
        return merged

    def known(self, tokens: int, dtype: DTypeLike) -> TokenValues | None:
        return TokenValues.copy_of(self.merged(tokens, dtype)) if self.unknown_from is None else None

    def to_plain(self, tokens: int, dtype: DTypeLike) -> tuple[bytes, int | None]:
        return TokenValues.copy_of(self.merged(tokens, dtype)).tail.tobytes(), self.unknown_from

    @classmethod
    def from_plain(cls, tokens: int, dtype: DTypeLike, tail: bytes, unknown_from: int | None) -> _History:
        return cls(_Turn(None, 0, TokenValues(tokens, np.frombuffer(tail, dtype))), unknown_from)


class TurnValues(NamedTuple):
    """What a trajectory's sample holds beside its tokens and routing."""

    # The tokens that the values belong to: the trajectory's own, and after a fork perhaps some that it dropped.
    tokens: TokenHistory = TokenHistory()
    generated: _History = _History()
    logprobs: _History = _History()
    extra: Mapping[str, Any] = MappingProxyType({})

    def with_turn(self, turn: Sample | None, tokens: TokenHistory, agreed: int) -> TurnValues:
        """`tokens` is the sequence after the turn, whose first `agreed` tokens cannot have changed."""
        if turn is None:
            generated, logprobs = self.generated.with_turn(None, agreed), self.logprobs.with_turn(None, agreed)
            return TurnValues(tokens, generated, logprobs, self.extra)
        if len(turn) <= agreed:  # an earlier turn again, which replaces no token
            tokens, kept = self.tokens, len(self.tokens)
        else:
            kept = self.tokens.agreement_from(agreed, turn.token_ids)
        return TurnValues(
            tokens,
            self.generated.with_turn(turn._generated, kept),
            self.logprobs.with_turn(turn._logprobs, kept),
            MappingProxyType({**self.extra, **turn.extra}) if turn.extra else self.extra,
        )

    def cut(self, end: int) -> TurnValues:
        return TurnValues(self.tokens.cut(end), self.generated.cut(end), self.logprobs.cut(end), self.extra)

    def applied_to(self, sample: Sample) -> Sample:
        generated, logprobs = self.generated.known(len(sample), np.bool_), self.logprobs.known(len(sample), np.float32)
        return sample._replace(_generated=generated, _logprobs=logprobs, extra=self.extra)

    def to_plain(self, held: int) -> tuple[Any, ...]:
        """Values for a pickle, which has the first `held` tokens already."""
        count, dropped = len(self.tokens), self.tokens.to_numpy()[held:].tolist()
        return dropped, self.generated.to_plain(count, np.bool_), self.logprobs.to_plain(count, "<f4"), dict(self.extra)

    @classmethod
    def from_plain(
        cls, held: TokenHistory, dropped: list[int], generated: Any, logprobs: Any, extra: dict[str, Any]
    ) -> TurnValues:
        tokens = held.extended_to(np.concatenate([held.to_numpy(), dropped])) if dropped else held
        return cls(
            tokens,
            _History.from_plain(len(tokens), np.bool_, *generated),
            _History.from_plain(len(tokens), "<f4", *logprobs),
            MappingProxyType(extra),
        )
