"""`routed-experts diff`."""

import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import chain, islice, zip_longest
from typing import Any

from routed_experts import AlignmentError, Diff, MoeLayout, RoutingError, Sample, diff

from .failure import FAILED, FOUND_PROBLEMS, complain, describe
from .inputs.item import Item
from .layout import layout_of
from .reading import Decoded, Tokens, decode_item, decode_only, selected
from .terminal import counted, say

OPTIONS_OF_B = ("choice", "reply", "start", "prompt_len", "completion_len")
_BAR_WIDTH = 40
_WORST_SHOWN = 5


@dataclass
class _Comparison:
    found: Diff
    checked: range
    """The positions at which both sides know their token."""
    tokens_differ_at: int | None

    @property
    def has_unknown_tokens(self) -> bool:
        return self.checked.start > 0 or not self.checked

    def as_json(self) -> dict[str, Any]:
        return _as_json(self.found) | {"tokens_checked": len(self.checked), "tokens_differ_at": self.tokens_differ_at}

    def notes(self) -> list[str]:
        notes = []
        if self.tokens_differ_at is not None:
            notes.append(
                f"the tokens differ at position {self.tokens_differ_at}, so only the shared prefix is compared"
            )
        if self.has_unknown_tokens:
            which = f"the first {self.checked.start} tokens" if self.checked else "the tokens"
            notes.append(f"{which} are assumed to be the same: A and B do not both hold their ids")
        return notes


def run(args: Namespace) -> int:
    layout = layout_of(args)
    own = {name: value for name in OPTIONS_OF_B if (value := getattr(args, f"{name}_b")) is not None}
    args_b = Namespace(**vars(args) | own)
    rest_a, rest_b = selected(args.a, args.reply), selected(args.b, args_b.reply)
    first_a, first_b = list(islice(rest_a, 2)), list(islice(rest_b, 2))
    if len(first_a) == len(first_b) == 2:
        return _compare_files(zip_longest(chain(first_a, rest_a), chain(first_b, rest_b)), args, args_b, layout)

    a, b = decode_only(first_a, args.a, args, layout), decode_only(first_b, args.b, args_b, layout)
    pair = _compare(a, b, layout)
    if args.json:
        print(json.dumps(pair.as_json()))
        if pair.tokens_differ_at is not None:
            complain(pair.notes()[0])
    else:
        say(f"A {a.summary()}")
        say(f"B {b.summary()}")
        _show(pair.found, pair.notes())
    return FOUND_PROBLEMS if pair.found.changed_tokens else 0


def _compare_files(
    pairs: Iterable[tuple[Any, Any]], args: Namespace, args_b: Namespace, layout: MoeLayout | None
) -> int:
    """Compares the items of two files in order, and keeps only totals and the worst pairs."""
    counts = dict.fromkeys(["pairs", "changed_pairs", "pairs_with_other_tokens", "pairs_with_unknown_tokens"], 0)
    total, status = Diff(0, 0, [], None), 0
    worst: list[tuple[int, _Comparison]] = []
    for index, (a, b) in enumerate(pairs):
        if a is None or b is None:
            shorter, longer = (args.a, args.b) if a is None else (args.b, args.a)
            complain(f"{shorter} ends after {counted(index, 'sample')}, but {longer} goes on")
            status = FAILED
            break
        if _has_no_routing(a) and _has_no_routing(b):
            continue
        try:
            pair = _compare(decode_item(a, args, layout), decode_item(b, args_b, layout), layout)
        except RoutingError as error:
            complain(describe(error, f"sample {index}"))
            status = FAILED
            continue
        total = _sum(total, pair.found)
        counts["pairs"] += 1
        counts["pairs_with_other_tokens"] += pair.tokens_differ_at is not None
        counts["pairs_with_unknown_tokens"] += pair.has_unknown_tokens
        if pair.found.changed_tokens:
            counts["changed_pairs"] += 1
            worst = sorted([*worst, (index, pair)], key=lambda each: -each[1].found.router_rate)[:_WORST_SHOWN]

    if not counts["pairs"]:
        raise AlignmentError("A and B have no pair of samples that can be compared")
    if args.json:
        print(json.dumps(_as_json(total) | counts | {"worst": [{"sample": n, **pair.as_json()} for n, pair in worst]}))
    else:
        _show_files(total, counts, worst)
    return status or (FOUND_PROBLEMS if worst else 0)


def _has_no_routing(item: Item) -> bool:
    return isinstance(item.content, Sample) and not item.content.routing_parts


def _compare(a: Decoded, b: Decoded, layout: MoeLayout | None) -> _Comparison:
    # Routing depends on every earlier token, so from the first token that differs it is bound to differ too.
    checked, differ_at = _compare_tokens(a.tokens, b.tokens)
    shared = a.routing if differ_at is None else a.routing[: max(0, differ_at - a.routing.start)]
    found = diff(shared, b.routing, layout=layout)
    if not found.compared:
        cause = "" if differ_at is None else f"the tokens differ at position {differ_at}, and before it "
        raise AlignmentError(f"{cause}A and B have no position with a real row in common: nothing can be compared")
    return _Comparison(found, checked, differ_at)


def _compare_tokens(a: Tokens | None, b: Tokens | None) -> tuple[range, int | None]:
    """The positions at which both know their token, and the first of those at which the tokens differ."""
    if a is None or b is None:
        return range(0), None
    both = range(max(a.start, b.start), min(a.start + len(a.ids), b.start + len(b.ids)))
    differs = a.ids[both.start - a.start :][: len(both)] != b.ids[both.start - b.start :][: len(both)]
    return both, both[int(differs.argmax())] if differs.any() else None


def _sum(a: Diff, b: Diff) -> Diff:
    compared = a.compared + b.compared
    return Diff(
        compared,
        a.changed_tokens + b.changed_tokens,
        [sum(counts) for counts in zip_longest(a.per_layer, b.per_layer, fillvalue=0)],
        first_changed=None,
        router_rate=(a.router_rate * a.compared + b.router_rate * b.compared) / compared,
        overlap=(a.overlap * a.compared + b.overlap * b.compared) / compared,
    )


def _as_json(found: Diff) -> dict[str, Any]:
    return asdict(found) | {"token_rate": found.token_rate}


def _show_files(total: Diff, counts: dict[str, int], worst: list[tuple[int, _Comparison]]) -> None:
    print(f"{counted(counts['pairs'], 'sample')} compared, {counts['changed_pairs']} changed")
    notes = []
    if count := counts["pairs_with_other_tokens"]:
        notes.append(f"the tokens differ in {counted(count, 'sample')}, where only the shared prefix is compared")
    if count := counts["pairs_with_unknown_tokens"]:
        notes.append(f"tokens are assumed to be the same in {counted(count, 'sample')}: A or B lacks their ids")
    _show(total, notes)
    if worst:
        print("worst first, by the share of routers that changed (--reply N shows one):")
    for index, pair in worst:
        found = pair.found
        print(
            f"  sample {index}: {found.router_rate:.1%} of routers, {found.changed_tokens} of {found.compared} tokens, "
            f"overlap {found.overlap:.4f}, first at position {found.first_changed}"
        )


def _show(found: Diff, notes: list[str]) -> None:
    print(f"{found.compared} tokens compared, {found.changed_tokens} changed ({found.token_rate:.1%})")
    for note in notes:
        print(note)
    if not found.changed_tokens:
        return
    print(f"overlap {found.overlap:.4f}: the mean share of a router's experts that both chose")
    if found.first_changed is not None:
        print(f"first change at position {found.first_changed}")
    print("layer  changed")
    for layer, count in enumerate(found.per_layer):
        if count:
            print(f"{layer:5}  {count:7}  {'#' * max(1, _BAR_WIDTH * count // found.compared)}")
