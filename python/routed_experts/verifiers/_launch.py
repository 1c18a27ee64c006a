"""Runs a command so that every Python process under it installs the drop-in when it imports verifiers."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from routed_experts import MoeLayout

# Python runs this folder's sitecustomize.py as it starts, and that file reads the variable.
_STARTUP_FOLDER = str(Path(__file__).resolve().with_name("_startup"))
_SETTINGS_VARIABLE = "ROUTED_EXPERTS_RUN"


def launch(command: list[str], layout: MoeLayout | None, transport: str) -> int:
    """Replaces this process with the command, so that signals and the exit code need no forwarding."""
    settings = {"layout": None if layout is None else asdict(layout), "transport": transport}
    # An empty entry in PYTHONPATH would add the working directory.
    path = os.pathsep.join(filter(None, [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, _SETTINGS_VARIABLE: json.dumps(settings)}
    if sys.platform == "win32":  # there, exec would start a second process and not wait for it
        return subprocess.call(command, env=environment)
    # Python ignores these two signals, and the command would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], command, environment)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
