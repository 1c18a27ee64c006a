"""Decode, align and pack the expert routing that inference servers return for router replay."""

from . import _core
from ._batch import Batch, pack, stack
from ._body import loads
from ._checks import Diff, Problem, Report, check, diff, expert_load
from ._core import (
    AlignmentError,
    FormatError,
    InvalidRoutingError,
    LimitError,
    MissingRoutingError,
    RoutingError,
)
from ._decode import compose_split_routed_experts, decode, slice_routed_experts
from ._encode import encode
from ._layout import MoeLayout
from ._response import from_response
from ._routing import RoutedExperts
from ._stream import from_stream
from ._trajectory import Trajectory

__version__ = _core.VERSION

__all__ = [
    "AlignmentError",
    "Batch",
    "Diff",
    "FormatError",
    "InvalidRoutingError",
    "LimitError",
    "MissingRoutingError",
    "MoeLayout",
    "Problem",
    "Report",
    "RoutedExperts",
    "RoutingError",
    "Trajectory",
    "check",
    "compose_split_routed_experts",
    "decode",
    "diff",
    "encode",
    "expert_load",
    "from_response",
    "from_stream",
    "loads",
    "pack",
    "slice_routed_experts",
    "stack",
]

# Pickles name a class by its module. With the public one, they outlive any move of the private files.
for _class in (Batch, Diff, MoeLayout, Problem, Report, RoutedExperts, Trajectory):
    _class.__module__ = __name__
