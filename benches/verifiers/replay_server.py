"""Serves ready-made replies from another process, so that making them is not measured."""

import multiprocessing
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from engine import Engine, serving


@dataclass
class RepeatingEngine(Engine):
    """For one request, sent many times."""

    body: bytes = b""

    def reply(self, path, request):
        self.requests.clear()
        self.body = self.body or super().reply(path, request)
        return self.body


def _serve(engines, pipe):
    with ExitStack() as stack:
        pipe.send([stack.enter_context(serving(engine)).url for engine in engines])
        pipe.recv()


@contextmanager
def serving_elsewhere(engines):
    """Sets the `url` of each engine."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve, args=(engines, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        for engine, url in zip(engines, ours.recv(), strict=True):
            engine.url = url
        yield
    finally:
        process.terminate()
        process.join()
