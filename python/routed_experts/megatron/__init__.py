"""Replay recorded routing in a megatron-core model. Needs torch, which the `torch` extra installs."""

from .._replay.attachment import UnsupportedModelError
from .._replay.capture import Capture
from .._replay.guard import ForeignRoutingWarning
from ._replay import RouterReplay

__all__ = ["Capture", "ForeignRoutingWarning", "RouterReplay", "UnsupportedModelError"]
