"""Starts `vllm serve` on loopback, and stops it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

STARTUP_SECONDS = 600
FLAGS = [
    "--enable-return-routed-experts",
    "--enable-scale-out",  # for the generate route
    "--reasoning-parser=qwen3",
    "--enable-prompt-tokens-details",  # so that a test can see that the prefix cache was used
    "--max-num-batched-tokens=128",  # so that long prompts run in several chunks
    "--max-num-seqs=32",
    "--enforce-eager",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serve(model, log):
    """Yields the server's URL. Its output goes to the file `log`."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        # In a process group of its own, which its engine's process joins.
        process = subprocess.Popen([*command, *FLAGS], stdout=output, stderr=output, process_group=0)
    try:
        url = f"http://127.0.0.1:{port}"
        wait_until_healthy(url, process, log)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_healthy(url, process, log):
    deadline = time.monotonic() + STARTUP_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.5)
    raise RuntimeError(f"vLLM did not start:\n{log.read_text()}")
