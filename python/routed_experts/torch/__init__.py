"""Replay recorded routing in a transformers model. Needs torch, which the `torch` extra installs."""

from .._replay.attachment import UnsupportedModelError
from .._replay.capture import Capture
from .._replay.foreign import ForeignRoutingWarning
from ._replay import RouterReplay

__all__ = ["Capture", "ForeignRoutingWarning", "RouterReplay", "UnsupportedModelError"]

# Pickled exceptions name their class, so these two must not depend on a private module's name.
ForeignRoutingWarning.__module__ = UnsupportedModelError.__module__ = __name__
