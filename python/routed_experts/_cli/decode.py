"""`routed-experts decode`."""

from argparse import Namespace

import numpy as np

from .output import replacing
from .reading import decode_each, decode_only, layout_of


def run(args: Namespace) -> int:
    layout = layout_of(args)
    if args.output is None:
        for decoded in decode_each(args.file, args, layout):
            print(decoded.summary())
        return 0
    decoded = decode_only(args.file, args, layout)
    with replacing(args.output, [args.file]) as file:
        np.save(file, np.asarray(decoded.routing))
    print(f"{decoded.summary()}\nwrote {args.output}")
    return 0
