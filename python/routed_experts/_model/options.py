"""The keyword options that the decoding functions share. `_core.Options` checks them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

from .. import _core

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from .layout import MoeLayout

Pad: TypeAlias = Literal["zeros", "repeat", "missing", "balanced"]

DEFAULTS = _core.Options()


class Options(TypedDict, total=False):
    max_seq_len: int | None
    pad: Pad | None
    on_missing: Literal["raise", "fill"]
    allow_surplus: bool
    layout: MoeLayout | None
    dtype: DTypeLike
    threads: int | None
    max_bytes: int
