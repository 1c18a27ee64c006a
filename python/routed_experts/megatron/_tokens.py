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
from ._call import DecoderCall

Split = Literal["zigzag", "contiguous"]


class TokenCheck:
    """`cut` is `shard` with this call's options, and `width` is that of its lines, or None if they are packed."""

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
            lines = np.split(np.asarray(tokens.values().cpu()), tokens.offsets().tolist()[1:-1])
            self._check_lines(lines, is_padded=False)
            return declared
        given = np.atleast_2d(np.asarray(tokens.cpu()))
        if given.shape != cut_shape:
            self._check_uncut(given)
            return declared
        try:
            if call.cp[1] > 1 and not call.is_contiguous:
                return self._split_that_fits(given)
            self._padding(given, call.cp, declared)
        except AlignmentError:
            # Uncut tokens may have that shape by chance.
            if call.is_first_stage or not self._holds_uncut(given):
                raise
        return declared

    def _split_that_fits(self, given: NDArray[Any]) -> Split:
        """slime's all-gather CP is contiguous, and only its tokens show that."""
        try:
            padding = self._padding(given, self._call.cp, "zigzag")
        except RoutingError as zigzag_error:
            try:
                if _is_padding(self._padding(given, self._call.cp, "contiguous")):
                    return "contiguous"
            except RoutingError:
                if not isinstance(zigzag_error, AlignmentError):  # the sizes allow no zigzag at all
                    raise
            raise zigzag_error from None
        # A zigzag also fits if it takes the tokens that differ for padding.
        if padding.any():
            with suppress(RoutingError):
                other = self._padding(given, self._call.cp, "contiguous")
                if len(other) < len(padding) and _is_padding(other):
                    return "contiguous"
        return "zigzag"

    def _padding(self, given: NDArray[Any], cp: tuple[int, int], split: Split) -> NDArray[Any]:
        """Verifies all of a CP rank's tokens, so that its TP ranks agree, and gives those that belong to no sample."""
        part = self._cut(self._samples, sharding=Sharding(cp, split=split, width=self._width), layers=())
        part.verify(given)
        padding: NDArray[Any] = given.T.ravel()[part.sample < 0]
        if self._width is None and not _is_padding(padding):
            problem = "input_ids: the packed sequences hold more than the samples. A sample is absent, or cut short"
            raise AlignmentError(problem, field="input_ids")
        return padding

    def _holds_uncut(self, given: NDArray[Any]) -> bool:
        with suppress(AlignmentError):
            self._check_uncut(given)
            return True
        return False

    def _check_uncut(self, given: NDArray[Any]) -> None:
        if self._width is None and len(given) == 1 < len(self._samples):
            self._padding(given, (0, 1), "contiguous")
        else:
            self._check_lines(list(given), is_padded=True)

    def _check_lines(self, lines: list[NDArray[Any]], is_padded: bool) -> None:
        """One line for each sample."""
        if len(lines) != len(self._samples):
            problem = f"input_ids: expected a line for each of the {len(self._samples)} samples, got {len(lines)}"
            raise AlignmentError(problem, field="input_ids", expected=len(self._samples), got=len(lines))
        # Padding on the left never reaches the routers if the lines are packed, or laid out anew for the first stage.
        may_start_late = is_padded and (self._width is None or not self._call.is_first_stage)
        for index, (sample, line) in enumerate(zip(self._samples, lines, strict=True)):
            start = _start_in(line, sample.token_ids) if may_start_late else 0
            end = start + len(sample) if is_padded or len(sample) == self._width else None
            _check_sample(index, sample.token_ids, line[start:end])


def _is_padding(tokens: NDArray[Any]) -> bool:
    """Trainers pad with 0, with the tokenizer's padding token, or with both."""
    others = tokens[tokens != 0]
    return bool((others == others[:1]).all())


def _start_in(line: NDArray[Any], tokens: NDArray[np.int32]) -> int:
    """Where a sample begins in a padded line. If it is not there, the likeliest place, for an error to point at."""
    found = line.astype(np.int32).tobytes().find(tokens.tobytes())
    if found >= 0:
        return found // tokens.itemsize
    return int((line != line[0]).argmax()) if len(line) and line[0] != tokens[0] else 0


def _check_sample(index: int, expected: NDArray[np.int32], got: NDArray[Any]) -> None:
    shared = min(len(expected), len(got))
    if (differs := expected[:shared] != got[:shared]).any():
        position = int(differs.argmax())
        token, other = int(expected[position]), int(got[position])
        raise AlignmentError(
            f"input_ids: expected token {token} of sample {index}, position {position}, got {other}. "
            "The tokens were changed, or the samples are in another order",
            field="input_ids",
            expected=token,
            got=other,
            position=position,
        )
    if len(expected) != len(got):
        problem = f"input_ids: sample {index} has {len(expected)} tokens, but its line has {len(got)}"
        raise AlignmentError(problem, field="input_ids", expected=len(expected), got=len(got))
