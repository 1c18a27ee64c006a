"""Checks a micro-batch's samples against the tokens that a stage was given.

A first stage gets its tokens *cut* for context parallelism (CP). Later stages do not read theirs, so trainers give
them the same, or the *uncut* samples, or None. Uncut tokens show the samples and their order, but not the cut.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .. import AlignmentError, RoutingError, Sample, Shard, Sharding
from .._replay.call import check_padding
from .._values.token_ids import common_prefix, token_mismatch
from ._call import DecoderCall

Split = Literal["zigzag", "contiguous"]


class TokenCheck:
    """`cut` is `shard` with this call's options, and `width` is that of its batch rows, or None if it is packed."""

    def __init__(self, samples: list[Sample], call: DecoderCall, cut: Callable[..., Shard], width: int | None) -> None:
        self._samples = [Sample(sample.token_ids, None) for sample in samples]  # so that no routing is read
        self._call, self._cut, self._width = call, cut, width

    def verified_split(self, cut_shape: tuple[int, int]) -> Split:
        """Raises unless the call's tokens are the samples', and says how CP cut them."""
        call, tokens = self._call, self._call.tokens
        declared: Split = "contiguous" if call.is_contiguous else "zigzag"
        if tokens is None:
            return declared
        if tokens.is_nested:
            jagged: Any = tokens
            rows = np.split(np.asarray(jagged.values().cpu()), jagged.offsets().tolist()[1:-1])
            self._check_one_per_row(rows, is_padded=False)
            return declared
        given = np.atleast_2d(np.asarray(tokens.cpu()))
        if given.shape != cut_shape:
            self._check_uncut(given)
            return declared
        try:
            if call.cp[1] > 1 and not call.is_contiguous:
                return self._split_that_fits(given)
            self._check_cut(given, call.cp, declared)
        except RoutingError:
            self._refuse_zigzag_of_whole_row(given)
            # Uncut tokens may have the shape of cut ones by chance.
            if call.is_first_stage or not self._holds_uncut(given):
                raise
        return declared

    def _split_that_fits(self, given: NDArray[Any]) -> Split:
        """slime's all-gather CP is contiguous, and only its tokens show that."""
        try:
            padding = self._check_cut(given, self._call.cp, "zigzag")
        except RoutingError as zigzag_error:
            try:
                self._check_cut(given, self._call.cp, "contiguous")
            except RoutingError:
                if not isinstance(zigzag_error, AlignmentError):  # the sizes allow no zigzag at all
                    raise
                raise zigzag_error from None
            return "contiguous"
        # A zigzag also fits if it takes the tokens that differ for padding.
        if padding.any():
            with suppress(RoutingError):
                if len(self._check_cut(given, self._call.cp, "contiguous")) < len(padding):
                    return "contiguous"
        return "zigzag"

    def _check_cut(self, given: NDArray[Any], cp: tuple[int, int], split: Split) -> NDArray[Any]:
        """Verifies all of a CP rank's tokens, so that its TP ranks agree. Gives the padding among them."""
        part = self._cut(self._samples, sharding=Sharding(cp, split=split, width=self._width), layers=())
        part.verify(given)
        padding: NDArray[Any] = given.T.ravel()[part.sample < 0]
        check_padding(padding)
        return padding

    def _refuse_zigzag_of_whole_row(self, given: NDArray[Any]) -> None:
        """A later stage that gets no tokens could not tell this cut from the usual one, so it is not supported."""
        rank, size = self._call.cp
        if self._width is not None or size == 1 or given.size % 2:
            return
        whole = np.asarray(self._cut(self._samples, sharding=Sharding(), layers=()).token_ids)
        mine = whole.reshape(2 * size, -1)[[rank, -1 - rank]].ravel()
        if (mine >= 0).any() and ((mine == given.ravel()) | (mine < 0)).all():
            raise AlignmentError(
                "input_ids: context parallelism cut one zigzag over the whole packed row, as Megatron's own "
                "use_per_sequence_balancing and dynamic_cp do. Cut a zigzag of each sample, or contiguous blocks",
                field="input_ids",
            )

    def _holds_uncut(self, given: NDArray[Any]) -> bool:
        with suppress(AlignmentError):
            self._check_uncut(given)
            return True
        return False

    def _check_uncut(self, given: NDArray[Any]) -> None:
        if self._width is None and len(given) == 1 < len(self._samples):
            self._check_cut(given, (0, 1), "contiguous")
        else:
            self._check_one_per_row(list(given), is_padded=True)

    def _check_one_per_row(self, rows: list[NDArray[Any]], is_padded: bool) -> None:
        if len(rows) != len(self._samples):
            problem = f"input_ids: expected a batch row for each of the {len(self._samples)} samples, got {len(rows)}"
            raise AlignmentError(problem, field="input_ids", expected=len(self._samples), got=len(rows))
        # Padding on the left never reaches the routers if the rows are packed, or laid out anew for the first stage.
        may_start_late = is_padded and (self._width is None or not self._call.is_first_stage)
        for index, (sample, row) in enumerate(zip(self._samples, rows, strict=True)):
            start = _start_in(row, sample.token_ids) if may_start_late else 0
            is_cut_short = len(sample) == self._width  # the rest of the sample does not reach the routers
            end = start + len(sample) if is_padded or is_cut_short else len(row)
            _check_sample(index, sample.token_ids, row[start:end])
            check_padding(np.concatenate([row[:start], row[:0] if is_cut_short else row[end:]]))


def _start_in(row: NDArray[Any], tokens: NDArray[np.int32]) -> int:
    """Where a sample begins in a padded row. If it is not there, the likeliest place, for an error to point at."""
    found = row.astype(np.int32).tobytes().find(tokens.tobytes())
    if found >= 0:
        return found // tokens.itemsize
    return int((row != row[0]).argmax()) if len(row) and row[0] != tokens[0] else 0


def _check_sample(index: int, expected: NDArray[np.int32], got: NDArray[Any]) -> None:
    if (at := common_prefix(expected, got)) < min(len(expected), len(got)):
        cause = "The tokens were changed, or the samples are in another order"
        raise token_mismatch("input_ids", expected=expected[at], got=got[at], position=at, sample=index, cause=cause)
    if len(expected) != len(got):
        problem = f"input_ids: sample {index} has {len(expected)} tokens, but its batch row has {len(got)}"
        raise AlignmentError(problem, field="input_ids", expected=len(expected), got=len(got))
