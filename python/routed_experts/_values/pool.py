"""The pool in which the memory of dropped results waits to be reused."""

from .. import _core


def release_memory() -> int:
    """Give back the memory that is kept for later results.

    Up to 64 MiB of dropped results are kept, because decoding into fresh pages takes about twice as long.

    Returns:
        How many bytes were freed.
    """
    return _core.release_pool()
