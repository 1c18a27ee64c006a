"""The steps that `pack`, `stack` and `shard` share. The core does the arithmetic and the copying."""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _core
from .._payloads.sources import Payload, to_source
from .._values.arrays import plain_list
from .._values.errors import AlignmentError, RoutingError
from .._values.layout import MoeLayout
from .._values.options import OnMissing, Pad, fills_missing
from .._values.sample import Sample

Samples: TypeAlias = Iterable[Sample | Payload | None]


class Inputs:
    """The caller's samples as three lists for the core: each one's routing, token ids and length."""

    def __init__(self, samples: Samples, lengths: Iterable[int] | None, layout: MoeLayout) -> None:
        if isinstance(samples, (Sample, _core.Rows)):
            raise TypeError(f"samples must be a list, got one {type(samples).__name__}: pass [sample]")
        options = _core.Options(layout=layout)
        self.layout = layout
        self.routing: list[_core.Source | tuple[_core.Rows, ...]] = []
        self.token_ids: list[NDArray[np.int32] | None] = []
        self.samples: list[Sample] = []  # leaves out inputs that are bare routing
        for index, sample in enumerate(samples):
            if isinstance(sample, Sample):
                self.samples.append(sample)
                self.routing.append(sample.routing_parts)
            elif isinstance(sample, _core.Rows):  # a `Source` of it would forget that no row is missing
                self.routing.append((sample,))
            else:
                self.routing.append(() if sample is None else to_source(sample, f"sample {index}", options))
            self.token_ids.append(sample.token_ids if isinstance(sample, Sample) else None)
        self.lengths: list[int] = self._lengths_of_samples() if lengths is None else plain_list(lengths)
        if len(self.lengths) != len(self.routing):
            expected, got = len(self.routing), len(self.lengths)
            problem = f"lengths: expected one for each of the {expected} samples, got {got}"
            raise AlignmentError(problem, field="lengths", expected=expected, got=got)

    def _lengths_of_samples(self) -> list[int]:
        lengths = []
        for index, token_ids in enumerate(self.token_ids):
            if token_ids is None:
                raise TypeError(
                    f"lengths is needed: sample {index} is not a Sample, and routing alone does not show whether "
                    "its last token has a row"
                )
            lengths.append(len(token_ids))
        return lengths


class BatchWriter:
    """Checks the samples' counts, and then makes each array of a batch or a shard.

    `geometry` says which token each row of the result belongs to. In the methods, `shape` is that of an array with one
    value for each row: `(rows,)`, or `(samples, width)` for `stack`.
    """

    def __init__(
        self,
        inputs: Inputs,
        geometry: _core.Geometry,
        *,
        layers: Iterable[int] | None,
        pad: Pad,
        on_missing: OnMissing,
        dtype: DTypeLike,
        by_layer: bool = False,
    ) -> None:
        chosen = None if layers is None else plain_list(layers)
        self.inputs, self._geometry = inputs, geometry
        self._plan = _core.BatchPlan(
            geometry,
            inputs.routing,
            inputs.token_ids,
            layout=inputs.layout,
            layers=chosen,
            by_layer=by_layer,
            pad=pad,
            fill_missing=fills_missing(on_missing),
            dtype=dtype,
        )
        self.chosen_layers = None if chosen is None else tuple(map(operator.index, chosen))
        self.rows, self.layers, self.top_k = geometry.rows(), self._plan.layers(), inputs.layout.top_k
        self.dtype: np.dtype[Any] = np.dtype(self._plan.dtype())

    def allocate_ids(self, ids_shape: tuple[int, ...]) -> NDArray[Any]:
        return view(self._plan.allocate(), self.dtype, ids_shape)

    def write_ids(self, ids: NDArray[Any], shape: tuple[int, ...]) -> dict[str, Any]:
        """Fills `ids`, and returns the fields that a `Batch` and a `Shard` have in common."""
        flags = view(self._plan.write(ids), np.bool_, (2, *shape))
        origins = view(self._geometry.origins(), np.int32, (2, *shape))
        return {
            "ids": ids,
            "mask": flags[0],
            "missing": flags[1],
            "sample": origins[0],
            "position": origins[1],
            "token_ids": self.lay_out(self.inputs.token_ids, np.int32, shape, padding_byte=0xFF),
            "lengths": np.array(self.inputs.lengths, np.int64),
        }

    def lay_out(
        self, tails: list[Any] | None, dtype: DTypeLike, shape: tuple[int, ...], padding_byte: int = 0
    ) -> NDArray[Any] | None:
        """One value for each row. `tails` has the values of each sample's last tokens, and earlier tokens get 0."""
        if tails is None or len(self.inputs.samples) < len(self.inputs.lengths):
            return None
        return view(self._geometry.lay_out(tails, np.dtype(dtype).itemsize, padding_byte), dtype, shape)


def view(memory: _core.OwnedBytes, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def check_writable(out: NDArray[Any]) -> None:
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise RoutingError("out must be writable and C-contiguous", field="out")
