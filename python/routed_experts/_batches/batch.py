"""The result of `pack` and `stack`."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._values.arrays import host_array
from .verify import check_same_tokens, known_tokens, read_input_ids, wrong_shape


@dataclass(frozen=True, eq=False)
class Batch:
    """The routing of several samples, with one row for each token of a training batch. Its arrays are writable.

    A row is *real* if a router chose it. Every other row holds *filler*: made-up ids that keep the shape whole.

    Attributes:
        ids: `[T, layers, top_k]` from `pack`, or `[B, T, layers, top_k]` from `stack`.
        mask: True for real rows. Like every array with one value for each token, it is `[T]` or `[B, T]`.
        lengths: The number of tokens of each sample.
        offsets: From `pack`, sample i and the padding that `align` adds to it are rows `offsets[i]:offsets[i + 1]`.
            None from `stack`.
        missing: True where a token has no real row, unless it is its sample's last: servers send no row for that.
        token_ids: The token of each row as int32, and -1 at padding. None unless every sample was a `Sample`.
        generated: Each token's `Sample.generated`, and false at padding. None unless every sample has it.
        logprobs: Each token's `Sample.logprobs`, and 0 at padding. A sample that has none gets NaN at its generated
            tokens. None if no logprob is known, or unless every sample was a `Sample`.
        sample: For each row, the index of the sample that it came from, or -1 at padding.
        position: For each row, its token's position in that sample, or -1 at padding.
        layers: The model's number for each layer of `ids`, if `layers=` chose them. Otherwise None.
    """

    ids: NDArray[Any]
    mask: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    offsets: NDArray[np.int64] | None
    _: KW_ONLY
    missing: NDArray[np.bool_] = None  # type: ignore[assignment]  # inferred if it is left out
    token_ids: NDArray[np.int32] | None = None
    generated: NDArray[np.bool_] | None = None
    logprobs: NDArray[np.float32] | None = None
    sample: NDArray[np.int32] | None = None
    position: NDArray[np.int32] | None = None
    layers: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.missing is None:
            vars(self)["missing"] = _infer_missing(self)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle from version 0.1.0 has no `missing`."""
        vars(self).update(fields)
        self.__post_init__()

    def verify(self, input_ids: ArrayLike) -> None:
        """Check that each row of routing belongs to the token that the trainer has in that place.

        Args:
            input_ids: The tokens that the model will get, as an array, a list or a tensor on any device. The shape is
                that of `mask`, or `[1, T]` for a packed batch. Whatever it holds at padding is ignored.

        Raises:
            AlignmentError: A token or the shape differs. The error names the first token's sample and position.
            RoutingError: The batch has no token ids, because some sample was not a `Sample`.

        Example:
            >>> sample = Sample([5, 6, 7], RoutedExperts.from_numpy([[[1, 2]], [[3, 4]]]))
            >>> pack([sample], layout=MoeLayout(1, 2, 8), pad_to=4).verify([5, 6, 7, 0])
        """
        expected, given = known_tokens(self.token_ids), read_input_ids(input_ids)
        if given.shape not in (expected.shape, (1, *expected.shape)):
            raise wrong_shape(expected.shape, given.shape)
        check_same_tokens(expected.ravel(), given.ravel(), "input_ids", partial(locate, self))


def locate(batch: Batch, row: int) -> tuple[int, int]:
    """The sample and the position of the token at this flat index. The batch must have token ids."""
    if batch.offsets is not None:
        sample = int(np.searchsorted(batch.offsets, row, side="right")) - 1
        return sample, row - int(batch.offsets[sample])
    sample, column = divmod(row, batch.mask.shape[1])
    return sample, int((known_tokens(batch.token_ids)[sample, :column] >= 0).sum())


def _infer_missing(batch: Batch) -> NDArray[np.bool_]:
    mask, lengths = host_array(batch.mask, "mask").astype(np.bool_), host_array(batch.lengths, "lengths")
    if batch.offsets is not None:
        needs_row = np.zeros_like(mask)
        for first, length in zip(host_array(batch.offsets, "offsets").tolist(), lengths.tolist(), strict=False):
            needs_row[first : first + max(length - 1, 0)] = True
        return needs_row & ~mask
    # A stacked batch does not record which side was padded, so try both. The right one has no real row in its
    # padding. If neither has, take the one with fewer missing rows.
    width, lengths = mask.shape[1], lengths[:, None]
    sides = []
    for first in (0, width - lengths):
        positions = np.arange(width) - first
        is_token = (positions >= 0) & (positions < lengths)
        sides.append(((mask & ~is_token).sum(), is_token & (positions != lengths - 1) & ~mask))
    missing: NDArray[np.bool_] = min(sides, key=lambda side: (side[0], side[1].sum()))[1]
    return missing
