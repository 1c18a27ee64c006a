"""One rank's routing, in the form that its routers take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._values.errors import RoutingError
from .._values.layout import MoeLayout
from .._values.options import OnMissing, Pad
from .plan import BatchWriter, Inputs, Samples, check_writable
from .sharding import Sharding, geometry_of
from .verify import check_same_tokens, known_tokens, read_input_ids, wrong_shape


@dataclass(frozen=True, eq=False)
class Shard:
    """The routing of one rank's tokens in that rank's layers. Its arrays are writable.

    Attributes:
        ids: `[layers, rows, top_k]`, C-contiguous. `ids[i]` is what the router of `layers[i]` takes.
        layers: The model's number for each layer of `ids`.
        sample: For each row, the index of the sample that it came from, or -1 at padding.
        position: For each row, its token's position in that sample, or -1 at padding.
        mask: True for rows that a router chose. The others hold filler.
        missing: True where a token has no real row, unless it is its sample's last: servers send no row for that.
        token_ids: The token of each row, and -1 at padding. None unless every sample was a `Sample`.
        lengths: The number of tokens of each whole sample.
        sharding: The `Sharding` that chose the rows.
    """

    ids: NDArray[Any]
    layers: tuple[int, ...]
    sample: NDArray[np.int32]
    position: NDArray[np.int32]
    mask: NDArray[np.bool_]
    missing: NDArray[np.bool_]
    token_ids: NDArray[np.int32] | None
    lengths: NDArray[np.int64]
    sharding: Sharding

    def verify(self, input_ids: ArrayLike) -> None:
        """Check that each row of routing belongs to the token that this rank has in that place.

        Call it for every micro-batch. Two shardings can give the same shapes and different tokens, and a router cannot
        tell.

        Args:
            input_ids: This rank's tokens, as an array, a list or a tensor on any device. The shape is the model's:
                `[1, tokens]`, or `[samples, tokens]` with a `width`. A flat array must be in the routers' order. The
                tokens may be from before or after the split for sequence parallelism. Padding is ignored.

        Raises:
            AlignmentError: A token or the shape differs. The error names the first token's sample and position.
            RoutingError: The shard has no token ids, because some sample was not a `Sample`.
        """
        expected, given = known_tokens(self.token_ids), read_input_ids(input_ids)
        batch_size = 1 if self.sharding.width is None else len(self.lengths)
        (rank, size), rows = self.sharding.sp, len(expected)
        is_flat = given.ndim == 1 or (given.ndim == 2 and len(given) == 1)
        if not (is_flat or (given.ndim == 2 and len(given) == batch_size)) or given.size not in (rows, rows * size):
            raise wrong_shape((rows,) if batch_size < 2 else (batch_size, rows // batch_size), given.shape)
        flat = given.T.ravel()  # the routers' order: one position of every sample, and then the next
        if given.size != rows:  # Megatron cuts for sequence parallelism inside the model, after the embedding
            flat = flat[rank * rows : (rank + 1) * rows]
        check_same_tokens(expected, flat, "input_ids", lambda row: (int(self.sample[row]), int(self.position[row])))


def shard(
    samples: Samples,
    lengths: Iterable[int] | None = None,
    *,
    layout: MoeLayout,
    sharding: Sharding,
    layers: Iterable[int] | None = None,
    offsets: Iterable[int] | None = None,
    pad_to: int | None = None,
    pad_to_multiple: int = 1,
    pad: Pad = "balanced",
    on_missing: OnMissing = "raise",
    dtype: DTypeLike = "int32",
    out: Any = None,
) -> Shard:
    """Cut one rank's rows and layers out of a micro-batch, without building the rest of it.

    Args:
        samples: The whole micro-batch: `Sample`s, or routing in any form that `decode` takes.
        lengths: The number of tokens of each sample. `Sample`s know theirs.
        layout: The model's layout.
        sharding: Which tokens this rank holds.
        layers: The model's numbers for this rank's layers, in order. It may be empty, and listing a dense layer is an
            error. By default `layout.moe_layers`.
        offsets: Megatron's `cu_seqlens_q_padded`: where each packed sample begins, before any split, and where the last
            ends. Any further entries mark sequences of padding. It replaces `align`, `tail` and `pad_to`.
        pad_to: Pad the packed micro-batch to this many tokens, counted over all ranks, before it is cut.
        pad_to_multiple: Then round that total up to a multiple of this.
        pad: The filler for rows that are not real, as in `pack`. Megatron needs distinct ids, as "balanced" has.
        on_missing: With "fill", a sample's routing may be None, start late, end early or have missing rows. The
            router must then choose for itself wherever `mask` is false.
        dtype: "int32", "int64", "int16" or "uint8". Megatron takes the first two.
        out: Flat memory to write into, such as a pinned buffer that is reused: an array or a CPU tensor of `dtype`, or
            plain bytes. It may be larger than needed. `ids` is then a view of its beginning.

    Returns:
        A `Shard`.

    Raises:
        AlignmentError: A sample's rows do not match its length or the layout, it does not fit, or a layer is dense.
        MissingRoutingError: A sample has no routing, or a missing row. Every rank raises, whichever holds the row.
        InvalidRoutingError: In this rank's rows and layers, an id is out of range, repeated or too large for `dtype`.
        RoutingError: A size does not divide among the ranks, or `out` is too small or shares memory with a sample.

    Example:
        >>> sample = Sample([5, 6, 7, 8], RoutedExperts.from_numpy([[[1, 2]], [[3, 4]], [[5, 6]]]))
        >>> mine = shard([sample], layout=MoeLayout(1, 2, 8), sharding=Sharding(cp=(1, 2), align=4))
        >>> mine.verify([6, 7])
        >>> mine.ids[0].tolist()
        [[3, 4], [5, 6]]
    """
    inputs = Inputs(samples, lengths, layout)
    geometry = geometry_of(sharding, inputs.lengths, offsets, pad_to, pad_to_multiple)
    if layers is None and not isinstance(layout, MoeLayout):
        raise TypeError(f"layout must be a MoeLayout, got {type(layout).__name__}. See MoeLayout.from_config")
    layers = layout.moe_layers if layers is None else layers
    writer = BatchWriter(inputs, geometry, layers=layers, pad=pad, on_missing=on_missing, dtype=dtype, by_layer=True)
    shape = (writer.layers, writer.rows, writer.top_k)
    ids = writer.allocate_ids(shape) if out is None else _view_of_start(out, shape, writer.dtype)
    return Shard(**writer.write_ids(ids, (writer.rows,)), layers=writer.chosen_layers or (), sharding=sharding)


def _view_of_start(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if type(out) is np.ndarray and out.shape == shape and out.dtype == dtype:
        check_writable(out)
        return out
    try:
        # Neither call copies. With a copy, the result would not end up in `out`.
        array: NDArray[Any] = out.numpy() if hasattr(out, "numpy") else np.asarray(memoryview(out))
    except (TypeError, ValueError) as error:
        raise TypeError(f"out must be an array, a CPU tensor or a buffer, got {type(out).__name__}") from error
    check_writable(array)
    if array.dtype not in (dtype, np.uint8) or (array.ndim != 1 and array.shape != shape):
        problem = f"out must be flat, and hold {dtype} or bytes, got shape {array.shape} of {array.dtype}"
        raise RoutingError(problem, field="out")
    needed = math.prod(shape) * dtype.itemsize // array.itemsize
    if array.size < needed:
        problem = f"out must have at least {needed} items for a shard of shape {shape}, got {array.size}"
        raise RoutingError(problem, field="out", expected=needed, got=array.size)
    return array.reshape(-1)[:needed].view(dtype).reshape(shape)
