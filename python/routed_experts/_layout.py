"""The shape of a model's routing."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from . import _core
from ._hf_config import read_config


@dataclass(frozen=True, init=False)
class MoeLayout:
    """`layers` counts every layer of the model, and `dense_layers` numbers those that have no router."""

    layers: int
    top_k: int
    num_experts: int
    dense_layers: tuple[int, ...]

    def __init__(self, layers: int, top_k: int, num_experts: int, dense_layers: Iterable[int] = ()) -> None:
        fields = vars(self)
        fields.update(layers=layers, top_k=top_k, num_experts=num_experts, dense_layers=tuple(dense_layers))
        _core.check_layout(self)
        # Plain ints, whatever integer type came.
        fields.update({name: operator.index(fields[name]) for name in ("layers", "top_k", "num_experts")})
        fields.update(dense_layers=tuple(sorted({operator.index(layer) for layer in self.dense_layers})))

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Read a Hugging Face config: a dict, a config object, or the path of a `config.json` or its folder."""
        return cls(*read_config(config))
