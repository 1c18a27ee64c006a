"""Arrays that come from a trainer, which may be tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import FormatError


def host_array(value: Any, field: str) -> NDArray[Any]:
    """`value` as an array. A tensor is brought to the CPU first."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":  # numpy has no such type
                value = value.float()
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{field}: expected a rectangular array: {error}", field=field) from error


def bool_array(value: Any, field: str) -> NDArray[np.bool_]:
    """Refuses numbers other than 0 and 1, because an additive mask or a list of indices means something else."""
    array = host_array(value, field)
    if array.dtype != np.bool_ and (array.dtype.kind not in "iuf" or ((array != 0) & (array != 1)).any()):
        raise FormatError(f"{field}: expected only true and false, or 1 and 0", field=field)
    return array.astype(np.bool_, copy=False)


def plain_list(values: Iterable[Any]) -> list[Any]:
    """The items as Python's own numbers. Otherwise a bool from numpy 1.26 or torch would pass for an integer."""
    return [value if type(value) is int or not hasattr(value, "tolist") else value.tolist() for value in values]
