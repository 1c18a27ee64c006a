"""Decode, align and pack the expert routing that inference servers return for router replay."""

from . import _core, _files, _replies, _training
from ._files import *  # noqa: F403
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
from ._replies import *  # noqa: F403
from ._training import *  # noqa: F403

__version__ = _core.VERSION

__all__ = [
    "AlignmentError",
    "FormatError",
    "InvalidRoutingError",
    "LimitError",
    "MissingRoutingError",
    "MoeLayout",
    "RoutedExperts",
    "RoutingError",
    "Sample",
    "release_memory",
]
__all__ += _files.__all__
__all__ += _replies.__all__
__all__ += _training.__all__

# Pickles name a class or a function by its module. With the public one, they outlive any move of the private files.
for _name in __all__:
    globals()[_name].__module__ = __name__
