"""Replay recorded routing in a transformers model. Needs torch, which the `torch` extra installs."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "routed_experts.torch needs torch: install routed-experts with its `torch` extra", name=error.name
    ) from error

from ._capture import Capture
from ._probe import UnsupportedModelError
from ._replay import RouterReplay

__all__ = ["Capture", "RouterReplay", "UnsupportedModelError"]

for _class in (Capture, RouterReplay, UnsupportedModelError):
    _class.__module__ = __name__
