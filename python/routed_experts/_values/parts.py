"""A sample's routing as consecutive parts, so that samples can hold the rows that they have in common once.

The parts have the same layers, top_k and dtype, and only the last may have filler.

pickle writes an object once, however many samples hold it. But it writes each view of that object in full. So a
`shareable` part keeps track of the views that `between` cuts from it, and `for_pickle` splits the part wherever one of
them ends. The part and its views are then pickled as the very same pieces.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias
from weakref import WeakValueDictionary

from .. import _core
from .errors import FormatError
from .routing import RoutedExperts, storing_as, wrap
from .sources import rows_source

Parts: TypeAlias = tuple[RoutedExperts, ...]


def end_of(rows: RoutedExperts) -> int:
    return rows.start + len(rows)


def shareable(rows: RoutedExperts) -> RoutedExperts:
    """Marks `rows`, in place, as rows that several samples may hold."""
    if not hasattr(rows, "_views"):
        rows._views = WeakValueDictionary()
    return rows


def between(rows: RoutedExperts, start: int, end: int) -> RoutedExperts:
    """A view of the rows for these positions."""
    if start == rows.start and end >= end_of(rows):
        return rows
    view = rows[start - rows.start : end - rows.start]
    if not hasattr(rows, "_views"):
        return view
    view._views = rows._views
    return rows._views.setdefault((view.start, end_of(view)), view)


def cut(parts: Parts, end: int) -> Parts:
    """The rows below position `end`. If there are none, one empty part keeps the shape."""
    if parts and end <= parts[0].start:
        return (wrap((b"", (0, *parts[0].shape[1:]), parts[0].dtype, end, 0)),)
    return tuple(between(part, part.start, end) for part in parts if part.start < end)


def is_worth_a_view(part: int, whole: int) -> bool:
    """Whether a view of `part` bytes wastes little by keeping all `whole` bytes alive."""
    return 8 * part >= 7 * whole


def fills_its_memory(rows: RoutedExperts) -> bool:
    """Whether `rows` can be kept without a copy: nobody can change their memory, and it holds little else."""
    owner = rows.data.obj
    return isinstance(owner, (_core.OwnedBytes, bytes)) and is_worth_a_view(rows.nbytes, memoryview(owner).nbytes)


def joined(parts: Sequence[RoutedExperts]) -> RoutedExperts:
    """A copy of consecutive parts, as one."""
    first, last = parts[0], parts[-1]
    # Filler is copied like any other row, and marked again afterwards.
    sources = [rows_source(moved(part, part.start, 0) if part.padding else part) for part in parts]
    data, shape, *_ = _core.join(sources, end_of(last) - first.start, storing_as(first.dtype))
    return wrap((data, shape, first.dtype, first.start, last.padding))


def for_pickle(parts: Sequence[RoutedExperts]) -> list[RoutedExperts]:
    """The same rows, split so that one pickle holds each shared row once."""
    pieces = []
    for part in parts:
        # `valuerefs` takes its list in one step, so another thread may cut views meanwhile.
        views = [ref() for ref in part._views.valuerefs()] if hasattr(part, "_views") else []
        inside = {end_of(view) for view in views if view is not None and part.start < end_of(view) < end_of(part)}
        pieces += [between(part, *piece) for piece in pairwise([part.start, *sorted(inside), end_of(part)])]
    return pieces


def check_consecutive(parts: Sequence[RoutedExperts], start: int) -> None:
    """Refuses parts from a pickle unless they are alike, and follow each other from position `start`."""
    for part in parts:
        is_alike = (part.shape[1:], part.dtype) == (parts[0].shape[1:], parts[0].dtype)
        if part.start != start or not is_alike or (part.padding and part is not parts[-1]):
            raise FormatError(f"routing: the pickle is damaged: {part} cannot be at position {start}", field="routing")
        start = end_of(part)


def are_shareable(parts: Sequence[RoutedExperts]) -> bool:
    return any(hasattr(part, "_views") for part in parts)


def moved(rows: RoutedExperts, start: int, padding: int) -> RoutedExperts:
    """The same memory, with another start or another count of filler rows."""
    return wrap((rows.data, rows.shape, rows.dtype, start, padding))
