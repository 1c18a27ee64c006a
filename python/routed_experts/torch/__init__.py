"""Replay recorded routing in a transformers model, or another torch model. The `torch` extra installs what it needs."""

from .._replay.attachment import UnsupportedModelError
from .._replay.capture import Capture
from .._replay.guard import ForeignRoutingWarning
from ._inputs import model_inputs
from ._replay import RouterReplay

__all__ = ["Capture", "ForeignRoutingWarning", "RouterReplay", "UnsupportedModelError", "model_inputs"]
