"""The hooks that read and write the nodes of a v1 trace. They are used only if the self-test passes with them."""

import inspect
from typing import Any

import numpy as np

from routed_experts import AlignmentError

from ._hooks import Function, Hook
from ._routing import CheckedRouting

GRAPH = "verifiers.v1.graph"


def shape_hook() -> Hook:
    """Fails a turn whose layers or top_k differ from those of the turns before it."""
    return Hook(GRAPH, "_commit_turn", _commit_turn, positional=2)


def rows_hook() -> Hook:
    """Saves decoding the rows twice. Before verifiers 0.4, it is also needed to replace each turn's filler row."""
    keywords = ("trace", "new_node_ids", "path_len", "payload")
    return Hook(GRAPH, "_attribute_routed_experts", _attribute_routed_experts, keywords=keywords)


def _commit_turn(original: Function, turn: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
    """The check must come first: the original adds nodes before it looks at routing, and never takes them back."""
    payload = getattr(response.tokens, "routed_experts", None)
    if isinstance(payload, CheckedRouting):
        columns = payload.routing.shape[1:]
        for node_id in turn.prefix_node_ids:
            earlier = turn.trace.nodes[node_id].routed_experts
            if earlier is not None and earlier.shape[1:] != columns:
                raise AlignmentError(
                    f"routed_experts: expected (layers, top_k) {earlier.shape[1:]} as in earlier turns, got {columns}",
                    field="routed_experts",
                    expected=earlier.shape[1:],
                    got=columns,
                )
    return original(turn, response, *args, **kwargs)


def _attribute_routed_experts(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The original only takes base64, so rows that are already decoded are given to the nodes here."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not isinstance(given["payload"], CheckedRouting):
        return original(*args, **kwargs)
    _give_rows_to_nodes(given["trace"].nodes, given["new_node_ids"], given["path_len"], given["payload"])
    return None


def _give_rows_to_nodes(nodes: list[Any], new_node_ids: list[int], position: int, checked: CheckedRouting) -> None:
    """The new nodes hold consecutive tokens from `position` on. Each gets a copy of its own rows."""
    rows, first = np.asarray(checked.routing), position - checked.routing.start
    if first > 0:
        _replace_filler(nodes, nodes[new_node_ids[0]].parent, rows[first - 1 : first].astype(checked.dtype))
    for node_id in new_node_ids:
        end = first + len(nodes[node_id].token_ids)
        # A node lies before the first row only if the user's sampling settings ask for a later start.
        if 0 <= first < end:
            nodes[node_id].routed_experts = rows[first:end].astype(checked.dtype)
        first = end


def _replace_filler(nodes: list[Any], node_id: int | None, row: Any) -> None:
    """The model has now run the previous turn's last token, so `row` replaces its filler."""
    while node_id is not None and len(nodes[node_id].token_ids) == 0:
        node_id = nodes[node_id].parent
    if node_id is not None and (node := nodes[node_id]).sampled and node.routed_experts is not None:
        # Not in place: this turn's ids may need a wider type.
        node.routed_experts = np.concatenate([node.routed_experts[:-1], row])
