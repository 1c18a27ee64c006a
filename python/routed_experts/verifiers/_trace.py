"""The hooks that reach into a v1 trace. They are attached only once the self-test has passed with them."""

import inspect
from typing import Any

import numpy as np

from routed_experts import AlignmentError

from ._aligned import Aligned
from ._hooks import Function, Hook

GRAPH = "verifiers.v1.graph"


def shape_hook() -> Hook:
    """Fails a turn whose layers or top_k differ from those of the turns before it."""
    return Hook(GRAPH, "_commit_turn", _commit_turn, 2)


def rows_hook() -> Hook:
    """Saves decoding the rows twice. Before verifiers 0.4 it is also what replaces each turn's filler row."""
    keywords = ("trace", "new_node_ids", "path_len", "payload")
    return Hook(GRAPH, "_attribute_routed_experts", _attribute_routed_experts, keywords=keywords)


def _commit_turn(original: Function, turn: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
    """The check must come first: the original adds nodes before it looks at routing, and never takes them back."""
    payload = getattr(response.tokens, "routed_experts", None)
    if isinstance(payload, Aligned):
        columns = payload.routing.shape[1:]
        for node_id in turn.prefix_node_ids:
            held = turn.trace.nodes[node_id].routed_experts
            if held is not None and held.shape[1:] != columns:
                raise AlignmentError(
                    f"routed_experts: expected (layers, top_k) {held.shape[1:]} as in earlier turns, got {columns}",
                    field="routed_experts",
                    expected=held.shape[1:],
                    got=columns,
                )
    return original(turn, response, *args, **kwargs)


def _attribute_routed_experts(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The original only takes base64, so rows that are already decoded are handed out here."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not isinstance(given["payload"], Aligned):
        return original(*args, **kwargs)
    _hand_out_rows(given["trace"].nodes, given["new_node_ids"], given["path_len"], given["payload"])
    return None


def _hand_out_rows(nodes: list[Any], new_node_ids: list[int], position: int, aligned: Aligned) -> None:
    """The new nodes hold consecutive tokens from `position` on. Each gets a copy of its own rows."""
    rows, first = np.asarray(aligned.routing), position - aligned.routing.start
    if first > 0:
        _repair_filler(nodes, nodes[new_node_ids[0]].parent, rows[first - 1 : first].astype(aligned.dtype))
    for node_id in new_node_ids:
        end = first + len(nodes[node_id].token_ids)
        # Only a start from the user's own sampling settings leaves a node without rows.
        if 0 <= first < end:
            nodes[node_id].routed_experts = rows[first:end].astype(aligned.dtype)
        first = end


def _repair_filler(nodes: list[Any], node_id: int | None, row: Any) -> None:
    """The last token of the previous turn has now been an input, so `row` replaces its filler."""
    while node_id is not None and len(nodes[node_id].token_ids) == 0:
        node_id = nodes[node_id].parent
    if node_id is not None and (node := nodes[node_id]).sampled and node.routed_experts is not None:
        # Not in place: this turn's ids may need a wider type.
        node.routed_experts = np.concatenate([node.routed_experts[:-1], row])
