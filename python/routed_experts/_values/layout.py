"""The shape of a model's routing."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from .. import _core
from .errors import AlignmentError
from .hf_config.layers import read_config


class _Checked:
    """Keeps the Rust copy of a layout in a slot, so that it stays out of `vars`, `asdict` and pickles."""

    __slots__ = ("_checked",)


@dataclass(frozen=True, init=False)
class MoeLayout(_Checked):
    """How many layers and experts a model has.

    With a layout, every expert id is checked against the number of experts. SGLang sends routing without a shape, so
    reading its replies needs one.

    Args:
        layers: Every layer of the model, dense ones included.
        top_k: How many experts each router picks for a token.
        num_experts: How many experts each router picks from.
        dense_layers: The numbers of the layers that have no experts.
        hash_layers: The numbers of the layers that look their experts up by token id, as DeepSeek-V4's first ones do.
            They need no replay, so their columns may hold real ids or zeros.

    Raises:
        RoutingError: A number is out of range, or no layer has a router.

    Example:
        >>> MoeLayout(layers=4, top_k=2, num_experts=8, dense_layers=[0]).moe_layers
        (1, 2, 3)
    """

    layers: int
    top_k: int
    num_experts: int
    dense_layers: tuple[int, ...]
    hash_layers: tuple[int, ...]

    def __init__(
        self,
        layers: int,
        top_k: int,
        num_experts: int,
        dense_layers: Iterable[int] = (),
        hash_layers: Iterable[int] = (),
    ) -> None:
        dense, hashed = tuple(dense_layers), tuple(hash_layers)
        object.__setattr__(self, "_checked", _core.Layout(layers, top_k, num_experts, dense, hashed))
        # Store plain ints, even if numpy's were given.
        vars(self).update(
            layers=operator.index(layers),
            top_k=operator.index(top_k),
            num_experts=operator.index(num_experts),
            dense_layers=tuple(sorted({operator.index(layer) for layer in dense})),
            hash_layers=tuple(sorted({operator.index(layer) for layer in hashed})),
        )

    @property
    def moe_layers(self) -> tuple[int, ...]:
        """The numbers of the layers whose router chooses its experts, in order: neither dense nor hash layers."""
        others = {*self.dense_layers, *self.hash_layers}
        return tuple(layer for layer in range(self.layers) if layer not in others)

    def layers_of(self, columns: int) -> tuple[int, ...]:
        """The model's layer number for each column, in routing that has this many columns.

        A server sends every layer, or leaves out the dense layers, or leaves out the hash layers too.

        Raises:
            AlignmentError: The number of columns fits none of the three.
        """
        for layers in (range(self.layers), sorted(self.moe_layers + self.hash_layers), self.moe_layers):
            if len(layers) == columns:
                return tuple(layers)
        problem = f"the layout expects {self.layers} layers, or {len(self.moe_layers)} MoE layers, got {columns}"
        raise AlignmentError(problem, field="layers", expected=self.layers, got=columns)

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Read the layout from a model's Hugging Face config.

        Args:
            config: A dict, a config object, or the path of a `config.json` or of its folder.

        Returns:
            The layout of the model's text decoder.

        Raises:
            FormatError: The config has no experts, or a setting that cannot be read.
            OSError: The file cannot be opened.
        """
        return cls(*read_config(config))

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value or name != "hash_layers"}
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in shown.items())})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        hash_layers = state.get("hash_layers", ())  # older pickles have none
        MoeLayout.__init__(self, self.layers, self.top_k, self.num_experts, self.dense_layers, hash_layers)
