"""`run`: becomes another command, whose Python processes each install the drop-in for verifiers."""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from routed_experts import MoeLayout, RoutingError

from .failure import complain
from .layout import add_layout_flags, layout_of

# Python runs the sitecustomize.py in this folder as it starts, and that reads the variable.
_STARTUP_FOLDER = str(Path(__file__).resolve().with_name("startup"))
_SETTINGS_VARIABLE = "ROUTED_EXPERTS_RUN"

# The exit codes of a shell.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


def add_command(commands: argparse._SubParsersAction) -> None:  # type: ignore[type-arg]
    command = commands.add_parser(
        "run",
        help="run a command with the drop-in for verifiers in every Python process",
        description="Run COMMAND. It, and every Python process under it, installs the drop-in on importing verifiers.",
        usage="%(prog)s [--config CONFIG | --layout L,K,E] [--transport {httpx,aiohttp}] -- COMMAND ...",
    )
    add_layout_flags(command)
    command.add_argument(
        "--transport",
        choices=["httpx", "aiohttp"],
        default="httpx",
        help="aiohttp reads replies with less CPU, and needs the httpx-aiohttp package (default: httpx)",
    )
    command.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    command.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words or not words[0]:
        raise RoutingError("run needs a command, as in: routed-experts run -- python train.py")
    environment = _environment(layout_of(args), args.transport)
    try:
        return _become(words, environment)
    except OSError as error:
        complain(f"cannot run {words[0]!r}: {error.strerror}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _environment(layout: MoeLayout | None, transport: str) -> dict[str, str]:
    settings = {"layout": None if layout is None else asdict(layout), "transport": transport}
    # An empty entry in PYTHONPATH would add the working directory.
    path = os.pathsep.join(filter(None, [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, _SETTINGS_VARIABLE: json.dumps(settings)}


def _become(words: list[str], environment: dict[str, str]) -> int:
    """The command takes over this process, so that its signals and exit code need no forwarding."""
    if sys.platform == "win32":  # there, exec would start a second process and not wait for it
        return subprocess.call(words, env=environment)
    # Python ignores these two, and a signal that is ignored stays so in the next program.
    ignored = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(words[0], words, environment)
    finally:
        for number, handler in ignored.items():
            signal.signal(number, handler)
