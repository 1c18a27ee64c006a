"""From routing to what a trainer takes."""

from .batch import Batch
from .checks import Problem, Report, check, expert_load
from .differences import Diff, diff
from .packing import pack, stack
from .prefixes import share_prefixes
from .sharding import Sharding
from .shards import Shard, shard
from .trajectory import Trajectory

__all__ = [
    "Batch",
    "Diff",
    "Problem",
    "Report",
    "Shard",
    "Sharding",
    "Trajectory",
    "check",
    "diff",
    "expert_load",
    "pack",
    "shard",
    "share_prefixes",
    "stack",
]
