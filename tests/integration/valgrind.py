"""Runs storage and buffer export under Valgrind. `make valgrind` fails on any error that involves the extension."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import routed_experts as rx


def exercise(tokens):
    layout = rx.MoeLayout(4, 8, 64)
    ids = np.resize(np.arange(64), (tokens, 4, 8))
    for form in ("vllm", "sglang"):
        raw = b'{"routed_experts":"%s"}' % rx.encode(ids, form).encode()
        routing = rx.from_response(raw, prompt_len=tokens, completion_len=1, layout=layout, threads=2)
        text = rx.loads(raw)["routed_experts"]
        buffers = []
        pickled = pickle.dumps(routing[1:], 5, buffer_callback=buffers.append)
        views = [np.asarray(routing), np.from_dlpack(routing), memoryview(routing), routing.data, routing[:0]]
        views += [pickle.loads(pickled, buffers=[bytearray(buffers[0])]), pickle.loads(pickled, buffers=buffers)]
        views += [copy.copy(routing), rx.pack([routing], [tokens + 1], layout=layout).ids]
        del raw, routing, buffers
        gc.collect()
        assert sum(len(bytes(view)) for view in views) > 0
        assert np.array_equal(views[0][:-1], ids)
        assert rx.check(rx.decode(bytearray(text), layout=layout), layout).ok
        with suppress(rx.FormatError):
            rx.decode(bytes(text[:-8]) + b"????AAAA", layout=layout)


def is_ours(error):
    frames = ElementTree.tostring(error, "unicode")
    is_class_table = error.findtext("kind").startswith("Leak") and "create_type_object" in frames  # once, on import
    return "routed_experts/_core" in frames and not is_class_table


def main():
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        flags = ["--xml=yes", f"--xml-file={report}", "--leak-check=full", "--show-leak-kinds=definite"]
        command = ["valgrind", *flags, "--num-callers=30", sys.executable, __file__, "exercise"]
        subprocess.run(command, env={**os.environ, "PYTHONMALLOC": "malloc"}, check=True)
        errors = ElementTree.parse(report).findall("error")
    ours = [error for error in errors if is_ours(error)]
    for error in ours:
        print(error.findtext("kind"), *[name.text for name in error.iter("fn")][:14], sep="\n  ")
    print(f"{len(ours)} errors in the extension; {len(errors) - len(ours)} in the interpreter, numpy or class set-up")
    return 1 if ours else 0


if __name__ == "__main__":
    if sys.argv[1:] != ["exercise"]:
        sys.exit(main())
    for tokens in (0, 1, 5, 2_000, 70_000):  # on the heap, recycled and mapped
        exercise(tokens)
