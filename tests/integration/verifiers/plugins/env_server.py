"""Starts an env server as prime-rl does, with no word of the drop-in, and prints its address."""

import pickle
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from verifiers.v1.serve.pool import serve_env

if __name__ == "__main__":
    printer = SimpleNamespace(put=partial(print, flush=True))
    settings = pickle.loads(Path(sys.argv[1]).read_bytes())
    serve_env(max_workers=2, address="tcp://127.0.0.1:0", address_queue=printer, **settings)
