"""`routed-experts diff`."""

import json
from argparse import Namespace
from dataclasses import asdict

from routed_experts import AlignmentError, Diff, diff

from .failure import FOUND_PROBLEMS, complain
from .layout import layout_of
from .reading import Decoded, Tokens, decode_only
from .terminal import say

OPTIONS_OF_B = ("choice", "reply", "start", "prompt_len", "completion_len")
_BAR_WIDTH = 40


def run(args: Namespace) -> int:
    layout = layout_of(args)
    own = {name: value for name in OPTIONS_OF_B if (value := getattr(args, f"{name}_b")) is not None}
    a, b = decode_only(args.a, args, layout), decode_only(args.b, Namespace(**vars(args) | own), layout)

    # Routing depends on every earlier token, so from the first token that differs it is bound to differ too.
    checked, fork = _compare_tokens(a.tokens, b.tokens)
    shared = a.routing if fork is None else a.routing[: max(0, fork - a.routing.start)]
    found = diff(shared, b.routing, layout=layout)
    if not found.compared:
        cause = "" if fork is None else f"the tokens differ at position {fork}, and before it "
        raise AlignmentError(f"{cause}A and B have no position with a real row in common: nothing can be compared")

    notes = _notes_on_tokens(checked, fork)
    if args.json:
        rates = {name: getattr(found, name) for name in ("token_rate", "router_rate", "overlap")}
        print(json.dumps({**asdict(found), **rates, "tokens_checked": len(checked), "tokens_differ_at": fork}))
        if fork is not None:
            complain(notes[0])
    else:
        _show(a, b, found, notes)
    return FOUND_PROBLEMS if found.changed_tokens else 0


def _compare_tokens(a: Tokens | None, b: Tokens | None) -> tuple[range, int | None]:
    """The positions at which both know their token, and the first of those at which the tokens differ."""
    if a is None or b is None:
        return range(0), None
    both = range(max(a.start, b.start), min(a.start + len(a.ids), b.start + len(b.ids)))
    differs = a.ids[both.start - a.start :][: len(both)] != b.ids[both.start - b.start :][: len(both)]
    return both, both[int(differs.argmax())] if differs.any() else None


def _notes_on_tokens(checked: range, fork: int | None) -> list[str]:
    if not checked:
        return ["the tokens are assumed to be the same: A and B do not both hold their ids"]
    differ = f"the tokens differ at position {fork}, so only the shared prefix is compared"
    assumed = f"the first {checked.start} tokens are assumed to be the same: A and B do not both hold their ids"
    return [differ] * (fork is not None) + [assumed] * (checked.start > 0)


def _show(a: Decoded, b: Decoded, found: Diff, notes: list[str]) -> None:
    say(f"A {a.summary()}")
    say(f"B {b.summary()}")
    print(f"{found.compared} tokens compared, {found.changed_tokens} changed ({found.token_rate:.1%})")
    for note in notes:
        print(note)
    if found.changed_tokens:
        print(f"overlap {found.overlap:.4f}: the mean share of a router's experts that both chose")
        print(f"first change at position {found.first_changed}\nlayer  changed")
    for layer, count in enumerate(found.per_layer):
        if count:
            print(f"{layer:5}  {count:7}  {'#' * max(1, _BAR_WIDTH * count // found.compared)}")
