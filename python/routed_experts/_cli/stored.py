"""Routing that was stored without its reply: a sample, a dump or an array."""

from argparse import Namespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routed_experts import AlignmentError, MissingRoutingError, MoeLayout, RoutedExperts, RoutingError, Sample, decode

from .inputs.item import Dump


def stored_routing(content: Sample | Dump | NDArray[Any], args: Namespace, layout: MoeLayout | None) -> RoutedExperts:
    """The stored rows as int16, checked against the flags. No filler row is added."""
    payload: Any
    if isinstance(content, np.ndarray):
        payload = _array_routing(content, args)
    elif isinstance(content, Dump):
        payload = {"start": args.start, **content}
    elif (payload := content.routing) is None:
        raise MissingRoutingError("the sample was saved without routing")
    routing = decode(payload, layout=layout)

    if args.start not in (None, routing.start):
        raise AlignmentError(f"the stored routing starts at position {routing.start}, but --start is {args.start}")
    tokens, end = _token_count(args), routing.start + len(routing)
    if tokens is not None and end != tokens and (routing.padding or end != tokens - 1):
        raise AlignmentError(f"the stored routing covers {end} positions, but the lengths add up to {tokens}")
    if args.max_seq_len is None:
        return routing
    if args.max_seq_len < 0:
        raise RoutingError(f"--max-seq-len must not be negative, got {args.max_seq_len}")
    return routing[: max(0, args.max_seq_len - routing.start)]


def _array_routing(ids: NDArray[Any], args: Namespace) -> RoutedExperts:
    """An array does not say where it starts or whether its last row is filler. The flags and its zeros tell."""
    # uint8 is kept, so that the check for ids that were wrapped to a byte still applies.
    start, dtype = args.start or 0, "uint8" if ids.dtype == np.uint8 else "int16"
    routing = RoutedExperts.from_numpy(ids, dtype=dtype, start=start)
    rows, _, top_k = routing.shape
    # No router chooses expert 0 twice. With top_k 1, only the lengths can tell filler from a real row.
    if rows and (start + rows == _token_count(args) or (top_k > 1 and not ids[-1].any())):
        return RoutedExperts.from_numpy(ids, dtype=dtype, start=start, padding=1)
    return routing


def _token_count(args: Namespace) -> int | None:
    return None if None in (args.prompt_len, args.completion_len) else int(args.prompt_len + args.completion_len)
