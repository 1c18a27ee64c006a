"""The adapter for `verifiers.v1`: its training client, and the trace to which a turn is committed."""

import asyncio
import inspect
from functools import partial
from typing import Any

import numpy as np

from .._model.errors import AlignmentError
from .._model.layout import MoeLayout
from ._aligned import Aligned, Sent
from ._generate import START_KEY
from ._hooks import Function, Hook
from ._turn_routing import TurnRouting

_CLIENT = "verifiers.v1.clients.train"
_GRAPH = "verifiers.v1.graph"


def hooks(layout: MoeLayout | None) -> list[Hook]:
    return [
        Hook(
            _CLIENT,
            "response_from_generate",
            ("(result, model, bridged_turn, mm_token_type_id_map)",),
            partial(_response_from_generate, layout),
        ),
        Hook(
            _CLIENT,
            "TrainClient.get_response",
            ("async (self, dialect, body, sampling, session_id, turn, headers)",),
            _get_response,
        ),
        Hook(_GRAPH, "_commit_turn", ("(turn, response)",), _commit_turn),
        Hook(
            _GRAPH,
            "_attribute_routed_experts",
            ("(trace, prefix_node_ids, new_node_ids, path_len, payload)", "(trace, new_node_ids, path_len, payload)"),
            _attribute_routed_experts,
        ),
    ]


def _response_from_generate(
    layout: MoeLayout | None, original: Function, result: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    response = original(result, *args, **kwargs)
    if sent := Sent.find(result):
        tokens = response.tokens
        # The trace needs every row that was requested, so a later start that the server echoes is an error.
        start = result.get(START_KEY) or 0
        tokens.routed_experts = TurnRouting(sent, len(tokens.prompt_ids), len(tokens.completion_ids), start, layout)
    return response


async def _get_response(original: Function, *args: Any, **kwargs: Any) -> Any:
    response = await original(*args, **kwargs)
    if routing := _routing_of(response):
        await asyncio.to_thread(routing.aligned)
    return response


def _commit_turn(original: Function, turn: Any, response: Any) -> Any:
    """Whatever can fail must do so here: the original adds nodes first, and never takes them back."""
    if routing := _routing_of(response):
        columns = routing.aligned().routing.shape[1:]
        for node_id in turn.prefix_node_ids:
            held = turn.trace.nodes[node_id].routed_experts
            if held is not None and held.shape[1:] != columns:
                raise AlignmentError(
                    f"routed_experts: expected (layers, top_k) {held.shape[1:]} as in earlier turns, got {columns}"
                )
    return original(turn, response)


def _routing_of(response: Any) -> TurnRouting | None:
    routing = getattr(response.tokens, "routed_experts", None)
    return routing if isinstance(routing, TurnRouting) else None


def _attribute_routed_experts(original: Function, *args: Any, **kwargs: Any) -> None:
    """The original only takes base64, so rows that are already decoded are handed out here."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if isinstance(given["payload"], TurnRouting):
        _hand_out_rows(given["trace"].nodes, given["new_node_ids"], given["path_len"], given["payload"].aligned())
    else:
        original(*args, **kwargs)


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
    while node_id is not None and not nodes[node_id].token_ids:
        node_id = nodes[node_id].parent
    if node_id is not None and (node := nodes[node_id]).sampled and node.routed_experts is not None:
        # Not in place: this turn's ids may need a wider type.
        node.routed_experts = np.concatenate([node.routed_experts[:-1], row])
