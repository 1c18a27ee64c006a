"""The steps that `pack`, `stack` and `shard` share. The core does the arithmetic and the copying."""

from __future__ import annotations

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
from .._values.sample import Sample, generated_tails, logprob_tails

Samples: TypeAlias = Iterable[Sample | Payload | None]


class Inputs:
    """Each sample's routing, token ids and length."""

    def __init__(self, samples: Samples, lengths: Iterable[int] | None, layout: MoeLayout) -> None:
        if isinstance(samples, (Sample, _core.Rows)):
            raise TypeError(f"samples must be a list, got one {type(samples).__name__}: pass [sample]")
        options = _core.Options(layout=layout)
        self.layout = layout
        self.sources: list[_core.Source | tuple[_core.Rows, ...]] = []
        self.token_ids: list[NDArray[np.int32] | None] = []
        self.samples: list[Sample] = []
        for index, sample in enumerate(samples):
            if isinstance(sample, Sample):
                self.samples.append(sample)
                self.sources.append(sample.routing_parts)
            else:
                self.sources.append(() if sample is None else to_source(sample, f"sample {index}", options))
            self.token_ids.append(sample.token_ids if isinstance(sample, Sample) else None)
        self.lengths: list[int] = self._own_lengths() if lengths is None else plain_list(lengths)
        if len(self.lengths) != len(self.sources):
            expected, got = len(self.sources), len(self.lengths)
            problem = f"lengths: expected one for each of the {expected} samples, got {got}"
            raise AlignmentError(problem, field="lengths", expected=expected, got=got)

    def _own_lengths(self) -> list[int]:
        lengths = []
        for index, token_ids in enumerate(self.token_ids):
            if token_ids is None:
                raise TypeError(
                    f"lengths is needed: sample {index} is not a Sample, and routing alone does not show whether "
                    "its last token has a row"
                )
            lengths.append(len(token_ids))
        return lengths


class Plan:
    """Samples whose counts are checked against a geometry, ready to be written."""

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
        fill_missing = fills_missing(on_missing)
        chosen = None if layers is None else plain_list(layers)
        self._inputs, self._geometry = inputs, geometry
        self._plan = _core.BatchPlan(
            geometry,
            inputs.sources,
            inputs.token_ids,
            layout=inputs.layout,
            layers=chosen,
            by_layer=by_layer,
            pad=pad,
            fill_missing=fill_missing,
            dtype=dtype,
        )
        self.chosen_layers = None if chosen is None else tuple(map(operator.index, chosen))
        self.rows, self.layers, self.top_k = geometry.rows(), self._plan.layers(), inputs.layout.top_k
        self.dtype: np.dtype[Any] = np.dtype(self._plan.dtype())

    def allocate(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return view(self._plan.allocate(), self.dtype, shape)

    def write(self, ids: NDArray[Any], rows: tuple[int, ...]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Fills `ids`, and gives `mask` and `missing` in the shape `rows`."""
        flags = view(self._plan.write(ids), np.bool_, (2, *rows))
        return flags[0], flags[1]

    def origins(self, rows: tuple[int, ...]) -> NDArray[np.int32]:
        """The sample and the position of each row, as `[2, *rows]`."""
        return view(self._geometry.origins(), np.int32, (2, *rows))

    def token_ids(self, rows: tuple[int, ...]) -> NDArray[np.int32] | None:
        return self._lay_out([sample.token_ids for sample in self._inputs.samples], np.int32, rows, padding=0xFF)

    def generated(self, rows: tuple[int, ...]) -> NDArray[np.bool_] | None:
        return self._lay_out(generated_tails(self._inputs.samples), np.bool_, rows)

    def logprobs(self, rows: tuple[int, ...]) -> NDArray[np.float32] | None:
        return self._lay_out(logprob_tails(self._inputs.samples), np.float32, rows)

    def _lay_out(
        self, tails: list[Any] | None, dtype: DTypeLike, rows: tuple[int, ...], padding: int = 0
    ) -> NDArray[Any] | None:
        """None unless every sample has values. Padding is filled with the byte `padding`."""
        if tails is None or len(tails) < len(self._inputs.lengths):
            return None
        return view(self._geometry.lay_out(tails, np.dtype(dtype).itemsize, padding), dtype, rows)


def view(memory: _core.OwnedBytes, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def check_writable(out: NDArray[Any]) -> None:
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise RoutingError("out must be writable and C-contiguous", field="out")
