"""Carries the expert routing of mixture-of-experts models from an inference server to a trainer, for router replay.

`read` turns a server's reply into `Sample`s, `pack`, `stack` and `shard` lay them out as the trainer does, and
`routed_experts.torch.RouterReplay` forces them into a model's routers.
"""

from . import _core
from ._files import load, save
from ._model.errors import (
    AlignmentError,
    FormatError,
    InvalidRoutingError,
    LimitError,
    MissingRoutingError,
    RoutingError,
)
from ._model.layout import MoeLayout
from ._model.pool import release_memory
from ._model.routing import RoutedExperts
from ._model.sample import Sample
from ._replies import (
    Reader,
    Reply,
    aread,
    compose_split_routed_experts,
    decode,
    encode,
    find_payloads,
    from_response,
    from_stream,
    loads,
    read,
    slice_routed_experts,
)
from ._training import (
    Batch,
    Diff,
    Problem,
    Report,
    Shard,
    Sharding,
    Trajectory,
    check,
    diff,
    expert_load,
    pack,
    shard,
    share_prefixes,
    stack,
)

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
    "Reader",
    "Reply",
    "Report",
    "RoutedExperts",
    "RoutingError",
    "Sample",
    "Shard",
    "Sharding",
    "Trajectory",
    "aread",
    "check",
    "compose_split_routed_experts",
    "decode",
    "diff",
    "encode",
    "expert_load",
    "find_payloads",
    "from_response",
    "from_stream",
    "load",
    "loads",
    "pack",
    "read",
    "release_memory",
    "save",
    "shard",
    "share_prefixes",
    "slice_routed_experts",
    "stack",
]

# A pickle names a class by its module. With the public one, it outlives any move of the private files.
_ERRORS = (AlignmentError, FormatError, InvalidRoutingError, LimitError, MissingRoutingError, RoutingError)
for _pickled in (*_ERRORS, Batch, Diff, MoeLayout, Problem, Report, RoutedExperts, Sample, Shard, Sharding, Trajectory):
    _pickled.__module__ = __name__
