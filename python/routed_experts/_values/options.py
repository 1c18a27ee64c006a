"""The keyword options that the decoding functions share. `_core.Options` checks them."""

from __future__ import annotations

from typing import Literal, TypeAlias, TypedDict

from numpy.typing import DTypeLike

from .. import _core
from .layout import MoeLayout

Pad: TypeAlias = Literal["zeros", "repeat", "missing", "balanced"]
OnMissing: TypeAlias = Literal["raise", "fill"]

DEFAULTS = _core.Options()


class DecodeKeywords(TypedDict, total=False):
    max_seq_len: int | None
    pad: Pad | None
    on_missing: OnMissing
    allow_surplus: bool
    layout: MoeLayout | None
    dtype: DTypeLike
    threads: int | None
    max_bytes: int


def fills_missing(on_missing: OnMissing) -> bool:
    """Whether the option is "fill". Any value but that and "raise" is an error."""
    return _core.Options(on_missing=on_missing).fills_missing
