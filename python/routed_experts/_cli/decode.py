"""`routed-experts decode`."""

from argparse import Namespace

import numpy as np
from numpy.lib import format as npy

from routed_experts import MoeLayout, RoutingError

from .failure import FAILED, complain
from .layout import layout_of
from .output import printing_aside_from, refuse_if_input, writing
from .reading import decode_item, decode_only, selected
from .terminal import say


def run(args: Namespace) -> int:
    layout = layout_of(args)
    if args.output is None:
        return _summarise_each(args, layout)
    refuse_if_input(args.output, [args.file], args.config)
    decoded = decode_only(selected(args.file, args.reply), args.file, args, layout)
    with writing(args.output) as file:
        # Not np.save: it asks for the file's position, which a pipe lacks.
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(np.asarray(decoded.routing)))
        file.write(decoded.routing.data)
    with printing_aside_from(args.output):
        say(decoded.summary())
        say(f"wrote {args.output}")
    return 0


def _summarise_each(args: Namespace, layout: MoeLayout | None) -> int:
    status = 0
    for item in selected(args.file, args.reply):
        try:
            say(decode_item(item, args, layout).summary())
        except RoutingError as error:
            complain(str(error))
            status = FAILED
    return status
