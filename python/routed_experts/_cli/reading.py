"""Decodes the items of a file, following the flags that all commands share."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from routed_experts import MoeLayout, Reply, RoutedExperts, RoutingError, Sample, loads, read

from .failure import FAILURES, describe
from .inputs.files import read_items
from .inputs.item import Chunks, Dump, Item
from .stored import stored_routing


class Tokens(NamedTuple):
    """The token ids that are known, which may be only the completion's."""

    start: int
    ids: NDArray[np.int32]


@dataclass
class Decoded:
    label: str
    form: str
    routing: RoutedExperts
    tokens: Tokens | None

    def summary(self) -> str:
        routing = self.routing
        rows, layers, top_k = routing.shape
        return (
            f"{self.label}: {self.form} form, {routing.dtype} [{rows}, {layers}, {top_k}] (tokens, layers, top_k), "
            f"start {routing.start}, padding {routing.padding}"
        )


class OpenedItem:
    """An item, ready to be asked for each of its choices. Routing that was stored without a reply is choice 0."""

    def __init__(self, item: Item, layout: MoeLayout | None) -> None:
        content = item.content
        if isinstance(content, BaseException):
            raise content
        if not isinstance(content, (Sample, Dump, np.ndarray)):
            content = read(map(loads, content) if isinstance(content, Chunks) else content, layout=layout)
        self._content: Any = content
        self._layout = layout
        self.choices = (content.choices if isinstance(content, Reply) else ()) or (0,)

    def decode(self, label: str, choice: int, args: Namespace) -> Decoded:
        content = self._content
        if isinstance(content, Reply):
            routing = _routing(content, choice, args, args.max_seq_len)
            return Decoded(label, str(content.form(choice)), routing, _tokens(content, choice, args, routing))
        if choice != 0:
            raise RoutingError(f"stored routing has no choice {choice}. --reply N picks one of several in a file")
        form = "parquet" if isinstance(content, Sample) else "dump" if isinstance(content, Dump) else "npy"
        tokens = Tokens(0, content.token_ids) if isinstance(content, Sample) else None
        return Decoded(label, form, stored_routing(content, args, self._layout), tokens)


def selected(name: str, wanted: int | None, on_bytes: Callable[[int], None] = lambda _: None) -> Iterator[Item]:
    """The item of a file that --reply asks for, or all of them."""
    items = read_items(name, on_bytes)
    if wanted is None:
        yield from items
        return
    for index, item in enumerate(items):
        if index == wanted:
            yield item
            return
    if isinstance(item.content, BaseException):  # the file ended in an error, so its length is not known
        yield item
    else:
        is_list = isinstance(item.content, str) and item.content.startswith("[")
        hint = ". A list from SGLang's /generate is one reply: use --choice" if is_list else ""
        yield Item(name, RoutingError(f"--reply must be from 0 to {index} for this file, got {wanted}{hint}"))


def decode_item(item: Item, args: Namespace, layout: MoeLayout | None) -> Decoded:
    try:
        return OpenedItem(item, layout).decode(item.label, args.choice, args)
    except FAILURES as error:
        raise RoutingError(describe(error, item.label)) from None


def decode_only(items: Iterable[Item], name: str, args: Namespace, layout: MoeLayout | None) -> Decoded:
    """For a command that needs the file to hold exactly one item."""
    first, *others = islice(items, 2)
    only = decode_item(first, args, layout)
    if not others:
        return only
    if isinstance(others[0].content, BaseException):
        raise RoutingError(describe(others[0].content, others[0].label))
    raise RoutingError(f"{name} holds several replies: pick one with --reply N, counting from 0")


def _routing(reply: Reply, choice: int, args: Namespace, max_seq_len: int | None) -> RoutedExperts:
    flags = {name: getattr(args, name) for name in ("start", "prompt_len", "completion_len", "allow_surplus")}
    routing = reply.routing(choice, required=True, max_seq_len=max_seq_len, on_missing=args.on_missing, **flags)
    assert routing is not None
    return routing


def _tokens(reply: Reply, choice: int, args: Namespace, routing: RoutedExperts) -> Tokens | None:
    # Routing needs only the number of tokens, so ids that are malformed count as unknown.
    with suppress(RoutingError):
        prompt, completion = reply.prompt_token_ids(choice), reply.completion_token_ids(choice)
        if prompt is not None and args.prompt_len in (None, len(prompt)):
            return Tokens(0, prompt if completion is None else np.concatenate([prompt, completion]))
        if completion is not None:
            whole = routing if args.max_seq_len is None else _routing(reply, choice, args, None)
            completion_len = len(completion) if args.completion_len is None else args.completion_len
            return Tokens(whole.start + len(whole) - completion_len, completion)
    return None
