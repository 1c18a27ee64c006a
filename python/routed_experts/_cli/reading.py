"""Decodes saved replies as the flags that all commands share ask."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._model.errors import RoutingError
from .._model.layout import MoeLayout
from .._model.payload import to_source
from .._model.routing import RoutedExperts
from .._replies.choice import Choice, choice_fields, split_reply
from .._replies.response import from_response, no_routing
from .._replies.stream import Stream
from .failure import about
from .files import SavedReply, read_replies


@dataclass
class Decoded:
    label: str
    form: str
    routing: RoutedExperts

    def summary(self) -> str:
        routing = self.routing
        rows, layers, top_k = routing.shape
        return (
            f"{self.label}: {self.form} form, {routing.dtype} [{rows}, {layers}, {top_k}] (tokens, layers, top_k), "
            f"start {routing.start}, padding {routing.padding}"
        )


def layout_of(args: Namespace) -> MoeLayout | None:
    if args.config is not None:
        return MoeLayout.from_config(args.config)
    return None if args.layout is None else MoeLayout(*args.layout)


def selected(replies: Iterable[SavedReply], wanted: int | None) -> Iterator[SavedReply]:
    count = 0
    for count, reply in enumerate(replies, 1):
        if wanted in (None, count - 1):
            yield reply
            if wanted is not None:
                return
    if wanted is not None:
        raise RoutingError(f"--reply must be from 0 to {count - 1} for this file, got {wanted}")


def choices_of(reply: Any) -> list[int]:
    if isinstance(reply, Stream):
        return reply.choice_indices()
    choices = split_reply(reply)[1] or [{}]
    return [choice_fields(choice, position)[0] for position, choice in enumerate(choices)]


def decode_choice(label: str, reply: Any, choice: int, args: Namespace, layout: MoeLayout | None) -> Decoded:
    whole = reply.reply_for(choice) if isinstance(reply, Stream) else reply
    keywords = ("start", "prompt_len", "completion_len", "max_seq_len", "allow_surplus", "on_missing")
    routing = from_response(whole, choice=choice, layout=layout, **{key: getattr(args, key) for key in keywords})
    if routing is None:
        if isinstance(reply, Stream):
            reply.explain_absence(choice, required=True)
        raise no_routing(choice)
    found = Choice(whole, choice)
    payload = found.payload()[1] if found.prompt_payload() is None else found.prompt_payload()
    return Decoded(label, to_source(payload, "", _core.Options(layout=layout)).form, routing)


def decode_each(name: str, args: Namespace, layout: MoeLayout | None) -> Iterator[Decoded]:
    for saved in selected(read_replies(name), args.reply):
        with about(saved.label):
            decoded = decode_choice(saved.label, saved.load(), args.choice, args, layout)
        yield decoded


def decode_only(name: str, args: Namespace, layout: MoeLayout | None) -> Decoded:
    replies = decode_each(name, args, layout)
    only = next(replies)
    if next(replies, None) is not None:
        raise RoutingError(f"{name} holds several replies: pick one with --reply N, counting from 0")
    return only
