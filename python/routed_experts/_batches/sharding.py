"""How a trainer spreads tokens over its ranks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from .. import _core
from .._values.arrays import plain_list
from .._values.errors import RoutingError


@dataclass(frozen=True)
class Sharding:
    """Which tokens of a micro-batch one rank of a trainer holds.

    Samples are padded, and then split for context parallelism. Each rank's part is split again for sequence
    parallelism. docs/batches.md has the values for each training framework.

    Args:
        cp: `(rank, size)` of context parallelism.
        sp: `(rank, size)` of sequence parallelism. That is the tensor-parallel rank and size if sequence parallelism is
            on, and `(0, 1)` if it is off. The rank keeps one of `size` equal blocks.
        split: How context parallelism cuts. "zigzag" cuts each sample into twice `size` chunks, and the rank keeps one
            from the front and the matching one from the back. "contiguous" cuts the whole into `size` equal blocks.
        align: Each packed sample is padded to a multiple of this. For a zigzag over more than one rank, it must be a
            multiple of twice the size of `cp`.
        tail: Where a packed zigzag puts the padding of `pad_to` and `pad_to_multiple`. With "last" it lengthens the
            last sample before the split. With "own" each rank appends its share afterwards.
        width: None for samples that are packed end to end (THD). Otherwise each sample is padded on the right to this
            width (BSHD), and `align` and `tail` play no part. The rows are then sequence-major, as Megatron's routers
            see them: one position of every sample, and then the next position.

    Raises:
        RoutingError: A rank is not below its size, or another value is out of range.

    Example:
        >>> Sharding(cp=(1, 2), sp=(0, 2), align=8).cp
        (1, 2)
    """

    cp: tuple[int, int] = (0, 1)
    sp: tuple[int, int] = (0, 1)
    split: Literal["zigzag", "contiguous"] = "zigzag"
    align: int = 1
    tail: Literal["last", "own"] = "last"
    width: int | None = None

    def __post_init__(self) -> None:
        for name, (first, second) in {"split": ("zigzag", "contiguous"), "tail": ("last", "own")}.items():
            if (value := getattr(self, name)) not in (first, second):
                raise RoutingError(f"{name} must be {first!r} or {second!r}, got {value!r}", field=name)
        # Store plain ints and tuples, even if the caller passed numpy integers, tensors or lists.
        vars(self).update(
            cp=_rank_and_size(self.cp, "cp"),
            sp=_rank_and_size(self.sp, "sp"),
            align=_count(self.align, "align"),
            width=None if self.width is None else _count(self.width, "width"),
        )
        if self.align == 0:
            raise RoutingError("align must be at least 1, got 0", field="align", got=0)


def geometry_of(
    sharding: Sharding, lengths: list[int], offsets: Iterable[int] | None, pad_to: int | None, pad_to_multiple: int
) -> _core.Geometry:
    if not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a Sharding, got {type(sharding).__name__}")
    if sharding.width is not None and (pad_to is not None or pad_to_multiple != 1):
        problem = "pad_to and pad_to_multiple are for packed samples: with a width, every sample is padded to that"
        raise RoutingError(problem, field="width")
    if offsets is not None and (sharding.width is not None or pad_to is not None or pad_to_multiple != 1):
        problem = "offsets say where all padding lies, so they cannot go with width, pad_to or pad_to_multiple"
        raise RoutingError(problem, field="offsets")
    bounds = None if offsets is None else plain_list(offsets)
    settings = (*sharding.cp, *sharding.sp, sharding.split == "zigzag", sharding.align, sharding.tail == "last")
    return _core.Geometry.sharded(lengths, settings, sharding.width, bounds, pad_to, pad_to_multiple)


def _count(value: Any, name: str) -> int:
    return _core.count(plain_list([value])[0], name)


def _rank_and_size(pair: Any, name: str) -> tuple[int, int]:
    try:
        rank, size = pair
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a pair (rank, size), got {pair!r}") from None
    rank, size = _count(rank, f"the rank in {name}"), _count(size, f"the size in {name}")
    if rank >= size:
        raise RoutingError(f"{name} must be (rank, size) with rank below size, got ({rank}, {size})", field=name)
    return rank, size
