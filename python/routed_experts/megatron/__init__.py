"""Replay recorded routing in a megatron-core model. Needs torch, which the `torch` extra installs."""

from ..torch import Capture, ForeignRoutingWarning, UnsupportedModelError
from ._replay import RouterReplay

__all__ = ["Capture", "ForeignRoutingWarning", "RouterReplay", "UnsupportedModelError"]
