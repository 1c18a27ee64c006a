"""`run`: runs a command whose Python processes each install the drop-in for verifiers."""

from __future__ import annotations

import argparse

from routed_experts import RoutingError

from ..verifiers._launch import launch
from .failure import complain
from .layout import add_layout_flags, layout_of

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
    layout = layout_of(args)
    try:
        return launch(words, layout, args.transport)
    except OSError as error:
        complain(f"cannot run {words[0]!r}: {error.strerror}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
