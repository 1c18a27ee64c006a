"""How running out of memory shows."""


def is_out_of_memory(error):
    # CPython can lose a MemoryError if it has no memory left for the traceback. That happens in pure Python too.
    is_lost = isinstance(error, SystemError) and error.args == ("error return without exception set",)
    return is_lost or isinstance(error, MemoryError)
