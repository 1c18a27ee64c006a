"""The keyword options that the decoding functions share. `_core.Options` checks them."""

from __future__ import annotations

from typing import Literal, TypeAlias, TypedDict

from numpy.typing import DTypeLike

from .. import _core
from .errors import RoutingError
from .layout import MoeLayout

Pad: TypeAlias = Literal["zeros", "repeat", "missing", "balanced"]
OnMissing: TypeAlias = Literal["raise", "fill"]

DEFAULTS = _core.Options()


class Options(TypedDict, total=False):
    max_seq_len: int | None
    pad: Pad | None
    on_missing: OnMissing
    allow_surplus: bool
    layout: MoeLayout | None
    dtype: DTypeLike
    threads: int | None
    max_bytes: int


def fills_missing(on_missing: OnMissing) -> bool:
    """Checks the option, for a function that makes no `_core.Options` of it."""
    if on_missing not in ("raise", "fill"):
        raise RoutingError(f"on_missing must be 'raise' or 'fill', got {on_missing!r}", field="on_missing")
    return on_missing == "fill"
