"""From routing to what a trainer takes."""

from .batch import Batch, pack, stack
from .checks import Diff, Problem, Report, check, diff, expert_load
from .trajectory import Trajectory

__all__ = ["Batch", "Diff", "Problem", "Report", "Trajectory", "check", "diff", "expert_load", "pack", "stack"]
