"""`routed-experts decode`."""

import sys
from argparse import Namespace

import numpy as np
from numpy.lib import format as npy

from .output import is_standard_output, replacing
from .reading import decode_each, decode_only, layout_of


def run(args: Namespace) -> int:
    layout = layout_of(args)
    if args.output is None:
        for decoded in decode_each(args.file, args, layout):
            print(decoded.summary())
        return 0
    decoded = decode_only(args.file, args, layout)
    report = sys.stderr if is_standard_output(args.output) else sys.stdout
    with replacing(args.output, [args.file]) as file:
        # Not np.save: it asks for the file's position, which a pipe lacks.
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(np.asarray(decoded.routing)))
        file.write(decoded.routing.data)
    print(f"{decoded.summary()}\nwrote {args.output}", file=report)
    return 0
