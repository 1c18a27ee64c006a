"""Carries the expert routing of mixture-of-experts models from an inference server to a trainer, for router replay.

`read` turns a server's reply into `Sample`s, `pack`, `stack` and `shard` lay them out as the trainer does, and
`routed_experts.torch.RouterReplay` forces them into a model's routers.
"""

from . import _core
from ._batches.batch import Batch
from ._batches.packing import pack, stack
from ._batches.sharding import Sharding
from ._batches.shards import Shard, shard
from ._checks.checks import Problem, Report, check, expert_load
from ._checks.differences import Diff, diff
from ._parquet.reading import load
from ._parquet.writing import save
from ._payloads.api import compose_split_routed_experts, decode, encode, slice_routed_experts
from ._replies.api import Reader, aread, find_payloads, from_response, from_stream, read
from ._replies.body import loads
from ._replies.reply import Reply
from ._turns.prefixes import share_prefixes
from ._turns.trajectory import Trajectory
from ._values.errors import (
    AlignmentError,
    FormatError,
    InvalidRoutingError,
    LimitError,
    MissingRoutingError,
    RoutingError,
)
from ._values.layout import MoeLayout
from ._values.pool import release_memory
from ._values.public_name import publish as _publish
from ._values.routing import RoutedExperts
from ._values.sample import Sample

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

_publish(__name__, AlignmentError, FormatError, InvalidRoutingError, LimitError, MissingRoutingError, RoutingError)
_publish(__name__, Batch, Diff, MoeLayout, Problem, Report, RoutedExperts, Sample, Shard, Sharding, Trajectory)
