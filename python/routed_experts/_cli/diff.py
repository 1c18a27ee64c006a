"""`routed-experts diff`."""

import json
from argparse import Namespace
from dataclasses import asdict

from .._model.errors import AlignmentError
from .._training.checks import diff
from .failure import FOUND_PROBLEMS
from .reading import decode_only, layout_of

OPTIONS_OF_B = ("choice", "reply", "start", "prompt_len", "completion_len")
_BAR_WIDTH = 40


def run(args: Namespace) -> int:
    layout = layout_of(args)
    own = {name: value for name in OPTIONS_OF_B if (value := getattr(args, f"{name}_b")) is not None}
    a, b = decode_only(args.a, args, layout), decode_only(args.b, Namespace(**vars(args) | own), layout)
    found = diff(a.routing, b.routing, layout=layout)
    if not found.compared:
        raise AlignmentError("the replies have no position with a real row in common, so there is nothing to compare")
    if args.json:
        print(json.dumps(asdict(found)))
    else:
        print(f"A {a.summary()}\nB {b.summary()}")
        share = found.changed_tokens / found.compared
        print(f"{found.compared} tokens compared, {found.changed_tokens} changed ({share:.1%})")
        if found.changed_tokens:
            print(f"first change at position {found.first_changed}\nlayer  changed")
        for layer, count in enumerate(found.per_layer):
            if count:
                print(f"{layer:5}  {count:7}  {'#' * max(1, _BAR_WIDTH * count // found.compared)}")
    return FOUND_PROBLEMS if found.changed_tokens else 0
