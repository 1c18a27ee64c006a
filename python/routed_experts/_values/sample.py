"""A sequence's token ids together with their routing, and the rest that a trainer needs."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import FrozenInstanceError
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .arrays import host_array
from .errors import AlignmentError, RoutingError
from .options import OnMissing, fills_missing
from .parts import Parts, are_shareable, check_consecutive, cut, end_of, for_pickle, joined, shareable
from .routing import RoutedExperts, check_pickle_version, storing_as, wrap
from .sources import array_source
from .token_ids import frozen_token_ids
from .token_values import all_values, last_values, read_tails, unknown_logprobs

# Version 1 held the tokens and the routing only.
_PICKLE_VERSION = 2


class Sample:
    """One sequence to train on. It cannot be changed, and it pickles. `==` compares tokens and routing only.

    Counts cannot tell a shifted row from a right one, but token ids can. So every later step that is given a
    `Sample` checks its tokens. Each array may be given as a list, an array or a tensor, and is copied.

    Args:
        token_ids: The whole sequence, prompt and completion.
        routing: A `RoutedExperts`, integers as `[tokens, layers, top_k]`, or None if there is none. It must end at the
            last token or at the one before. If it has a filler row, that must be the last token's.
        generated: For each token, whether the model sampled it. This is the loss mask.
        logprobs: For each token, the server's logprob of that token, 0 where it was not generated, and NaN if unknown.
        extra: Your own values by name, such as a reward.
        on_missing: With "fill", the routing may end early, and the other tokens get missing rows.

    Attributes:
        token_ids: A read-only int32 array.
        routing_parts: The routing as it is held: consecutive `RoutedExperts`, which other samples may share. Empty if
            there is no routing.
        extra: A read-only mapping.

    Raises:
        AlignmentError: The routing does not end where the tokens do, or another array has the wrong length.
        FormatError: `token_ids` is not a flat sequence of integers from 0 to 2**31 - 1, or an array has the wrong type.
        RoutingError: A token that was not generated has a logprob other than 0.

    Example:
        >>> sample = Sample([5, 6, 7], [[[1, 2]], [[3, 4]]], generated=[0, 1, 1]).with_extra(reward=1.0)
        >>> sample[:2].generated.tolist(), sample[:2].extra["reward"]
        ([False, True], 1.0)
    """

    token_ids: NDArray[np.int32]
    routing_parts: Parts
    extra: Mapping[str, Any] = MappingProxyType({})
    # Tails: see token_values.py.
    _generated: bytes | None = None
    _logprobs: bytes | None = None

    def __init__(
        self,
        token_ids: ArrayLike,
        routing: RoutedExperts | ArrayLike | None,
        *,
        generated: ArrayLike | None = None,
        logprobs: ArrayLike | None = None,
        extra: Mapping[str, Any] | None = None,
        on_missing: OnMissing = "raise",
    ) -> None:
        fill_missing = fills_missing(on_missing)
        ids = frozen_token_ids(host_array(token_ids, "token_ids"))
        parts = () if routing is None else (_read_routing(routing, len(ids), fill_missing),)
        mask, values = read_tails(generated, logprobs, len(ids))
        vars(self).update(token_ids=ids, routing_parts=parts, _generated=mask, _logprobs=values)
        if extra is not None:
            vars(self)["extra"] = _read_extra(extra)

    @classmethod
    def from_row(cls, row: Any) -> Self:
        """The sample in one row of a file that `save` wrote, as another library read it.

        Args:
            row: A row as pyarrow, pandas, polars, DuckDB, `datasets` or Ray Data give it.

        Returns:
            The saved sample, which shares no memory with the row. Its `extra` is as `load` gives it, with any column
            that another program added.

        Raises:
            FormatError: A column is absent or malformed, the row is of a newer format version, or it does not match
                its checksum. To edit a row on purpose, drop its `checksum` column.
            AlignmentError: The routing does not end where the tokens do.
            InvalidRoutingError: An expert id is out of range.

        Example:
            >>> import pandas
            >>> save("rollouts.parquet", [Sample([5, 6, 7], None)])
            >>> Sample.from_row(pandas.read_parquet("rollouts.parquet").iloc[0])
            Sample(tokens=3, routing=None)
        """
        from .._parquet.row import sample_of_row  # here, because that module builds on this one

        sample = object.__new__(cls)
        vars(sample).update(vars(sample_of_row(row)))
        return sample

    @property
    def routing(self) -> RoutedExperts | None:
        """The routing in one piece. If it is held in parts, each use makes a copy, which the sample does not keep."""
        parts = self.routing_parts
        return joined(parts) if len(parts) > 1 else parts[0] if parts else None

    @property
    def routing_shape(self) -> tuple[int, int, int] | None:
        """The shape of `routing` without joining its parts, or None if there is no routing."""
        parts = self.routing_parts
        return (end_of(parts[-1]) - parts[0].start, *parts[0].shape[1:]) if parts else None

    @property
    def generated(self) -> NDArray[np.bool_] | None:
        """For each token, whether the model sampled it: the loss mask. Read-only, and None if unknown."""
        return None if self._generated is None else all_values(self._generated, len(self), np.bool_)

    @property
    def logprobs(self) -> NDArray[np.float32] | None:
        """Each token's logprob on the server: 0 if not generated, NaN if unknown. Read-only; None if none is known."""
        return None if self._logprobs is None else all_values(self._logprobs, len(self), np.float32)

    def with_extra(self, /, **values: Any) -> Self:
        """A sample with these values added to `extra`, or replaced in it. It shares everything else."""
        return self._replace(extra=MappingProxyType({**self.extra, **values}))

    def _replace(self, **members: Any) -> Self:
        """A sample with other members, which are not checked."""
        sample = object.__new__(type(self))
        vars(sample).update(vars(self), **members)
        return sample

    def __len__(self) -> int:
        """The number of tokens."""
        return len(self.token_ids)

    def __getitem__(self, tokens: slice) -> Self:
        """`sample[:n]` is the first n tokens, with their mask and logprobs, a view of their rows and all `extra`."""
        if not isinstance(tokens, slice):
            raise TypeError(f"a Sample takes a slice such as [:n], got {type(tokens).__name__}")
        first, end, step = tokens.indices(len(self))
        if first != 0 or step != 1:
            raise RoutingError("a token's routing depends on all tokens before it, so a Sample can only be cut as [:n]")
        dropped = len(self) - end
        return self._replace(
            token_ids=self.token_ids[:end],
            routing_parts=cut(self.routing_parts, end),
            _generated=self._generated and self._generated[: -dropped or None],
            _logprobs=self._logprobs and self._logprobs[: -4 * dropped or None],
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample):
            return NotImplemented
        return np.array_equal(self.token_ids, other.token_ids) and self.routing == other.routing

    def __hash__(self) -> int:
        return hash((self.token_ids.tobytes(), self.routing_shape))

    def __repr__(self) -> str:
        routing = "None"
        if parts := self.routing_parts:
            facts = f"dtype={parts[0].dtype!r}, start={parts[0].start}, padding={parts[-1].padding}"
            routing = f"RoutedExperts(shape={self.routing_shape}, {facts})"
        extra = f", extra={reprlib.repr(dict(self.extra))}" if self.extra else ""
        return f"Sample(tokens={len(self)}, routing={routing}{extra})"

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot set {name!r}: a Sample cannot be changed. with_extra adds your own values")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete {name!r}: a Sample cannot be changed")

    def __getstate__(self) -> tuple[Any, ...]:
        # Bytes and not arrays, whose pickle would depend on numpy's version.
        routing = for_pickle(self.routing_parts), are_shareable(self.routing_parts)
        return _PICKLE_VERSION, self.token_ids.tobytes(), *routing, self._generated, self._logprobs, dict(self.extra)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0], _PICKLE_VERSION)
        if state[0] == 1:
            Sample.__init__(self, np.frombuffer(state[1], "<i4"), state[2])
            return
        _, token_bytes, parts, is_shared, mask_tail, logprobs_tail, extra = state
        ids = np.frombuffer(token_bytes, "<i4")
        generated = None if mask_tail is None else last_values(mask_tail, len(ids), np.uint8)
        logprobs = None if logprobs_tail is None else last_values(logprobs_tail, len(ids), np.float32)
        Sample.__init__(self, ids, None, generated=generated, logprobs=logprobs, extra=extra)
        if parts:
            check_consecutive(parts, parts[0].start)
            _check_ends_together(parts[-1], len(ids))
        vars(self)["routing_parts"] = tuple(map(shareable, parts) if is_shared else parts)


def adopt(token_ids: NDArray[np.int32], parts: Parts, prompt_len: int, logprobs: bytes | None) -> Sample:
    """A reply's sample, from read-only values whose lengths are already checked. Nothing is copied or scanned.

    Every token after the first `prompt_len` was generated, and `logprobs` has one float32 for each of those.
    """
    sample = object.__new__(Sample)
    members = sample.__dict__
    members["token_ids"], members["routing_parts"] = token_ids, parts
    members["_generated"], members["_logprobs"] = b"\1" * (len(token_ids) - prompt_len), logprobs
    return sample


def generated_tails(samples: Sequence[Sample]) -> list[bytes] | None:
    """The tail of each sample's loss mask, for a batch. None unless every sample has one."""
    tails = [sample._generated for sample in samples if sample._generated is not None]
    return tails if len(tails) == len(samples) else None


def logprob_tails(samples: Sequence[Sample]) -> list[bytes] | None:
    """The tail of each sample's logprobs, for a batch, with NaN for a sample that has none. None if none is known."""
    having = [sample for sample in samples if sample._logprobs is not None]
    if len(having) < len(samples) and all(sample._generated == b"" for sample in having):
        return None
    return [_unknown_tail(sample) if sample._logprobs is None else sample._logprobs for sample in samples]


def _unknown_tail(sample: Sample) -> bytes:
    """Without a mask, any token may have been generated."""
    mask = b"\1" * len(sample) if sample._generated is None else sample._generated
    return unknown_logprobs(np.frombuffer(mask, np.bool_)).tobytes()


def _read_extra(extra: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a mapping from names to values, got {type(extra).__name__}")
    for name in extra:
        if not isinstance(name, str):
            raise TypeError(f"each name in extra must be a str, got {name!r}")
    return MappingProxyType(dict(extra))


def _read_routing(routing: RoutedExperts | ArrayLike, tokens: int, fill_missing: bool) -> RoutedExperts:
    if not isinstance(routing, RoutedExperts):
        if not isinstance(routing, (list, tuple)) and not hasattr(routing, "__array__"):
            raise TypeError(
                f"routing must be a RoutedExperts, an integer array or None, got {type(routing).__name__}. "
                "`decode` reads a server's payload"
            )
        ids = host_array(routing, "routing")
        options = storing_as("uint8" if ids.dtype == np.uint8 else "int16")
        routing = wrap(_core.decode(array_source(ids, "routing"), options))
    if fill_missing and end_of(routing) - routing.padding < tokens - 1:
        real = len(routing) - routing.padding
        ids = np.full((tokens - 1 - routing.start, *routing.shape[1:]), -1, np.int16)
        ids[:real] = np.asarray(routing)[:real]
        routing = RoutedExperts.from_numpy(ids, start=routing.start)
    _check_ends_together(routing, tokens)
    return routing


def _check_ends_together(routing: RoutedExperts, tokens: int) -> None:
    end = end_of(routing)
    if routing.padding > 1 or (routing.padding and end != tokens):
        raise AlignmentError(
            f"routing: only the last of the {tokens} tokens may have filler, "
            f"but it begins at position {end - routing.padding}",
            field="routing",
            expected=tokens,
            got=end,
            position=end - routing.padding,
        )
    if end not in (tokens, tokens - 1):
        raise AlignmentError(
            f"routing: for {tokens} tokens, expected the rows to cover {tokens} positions or one fewer, got {end}",
            field="routing",
            expected=tokens,
            got=end,
            remedy="fill" if end < tokens else None,
        )
