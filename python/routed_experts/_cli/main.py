"""Arguments and exit codes."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

from routed_experts import __version__

from . import decode, diff, inspect, run
from .failure import FAILED, FAILURES, complain, describe
from .layout import add_layout_flags

_FILE_HELP = "replies as JSON, JSON Lines or SSE, saved samples, or a .npy array; may be gzipped; - for standard input"
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message}. See {self.prog} --help")
        self.exit(FAILED)

    def _print_message(self, message: str, file: Any = None) -> None:
        # argparse would hide a failure to write --help or --version.
        _require_standard_output()
        print(message, end="", file=file, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(argv)
        if args.run is not run.run:
            _require_standard_output()
        status: int = args.run(args)
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return FAILED
    except FAILURES as error:
        # An error about any other file carries that file's name.
        is_unnamed = isinstance(error, OSError) and error.filename is None
        complain(describe(error, "standard output" if is_unnamed else None))
        return FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        _flush_or_discard(sys.stdout)
        _flush_or_discard(sys.stderr)
    return status


def _require_standard_output() -> None:
    if sys.stdout is None:
        raise OSError(errno.EBADF, "it is closed")


def _flush_or_discard(stream: TextIO | None) -> None:
    """If output is left unwritten, Python tries again as it exits, prints a second error and changes the exit code."""
    if stream is None:
        return
    try:
        stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="routed-experts", description="Read the expert routing in inference servers' replies.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("decode", help="decode a reply to a token-aligned int16 array")
    command.add_argument("file", metavar="FILE", help=_FILE_HELP)
    command.add_argument("-o", "--output", type=Path, metavar="OUT.npy", help="write the array here")
    _add_reply_options(command, default_choice=0)
    command.set_defaults(run=decode.run)

    command = commands.add_parser("inspect", help="show form, shape, coverage, problems and load; exit 1 on problems")
    command.add_argument("files", nargs="+", metavar="FILE", help=_FILE_HELP)
    command.add_argument("--json", action="store_true", help="print one JSON list, for scripts")
    command.add_argument("--plot", type=Path, metavar="OUT.png", help="draw the expert load (needs the plot extra)")
    _add_reply_options(command, default_choice=None)
    command.set_defaults(run=inspect.run)

    command = commands.add_parser(
        "diff", help="compare two replies, or two files sample by sample; exit 1 if they differ"
    )
    command.add_argument("a", metavar="A", help=_FILE_HELP)
    command.add_argument("b", metavar="B")
    command.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    _add_reply_options(command, default_choice=0)
    for name in diff.OPTIONS_OF_B:
        flag = "--" + name.replace("_", "-")
        command.add_argument(f"{flag}-b", type=int, metavar="N", help=f"{flag} for B, if it is not A's")
    command.set_defaults(run=diff.run)

    run.add_command(commands)
    return parser


def _add_reply_options(command: argparse.ArgumentParser, default_choice: int | None) -> None:
    which = "every one" if default_choice is None else default_choice
    command.add_argument(
        "--choice", type=int, metavar="N", default=default_choice, help=f"its index (default: {which})"
    )
    for flag, meaning in [
        ("--reply", "which reply or sample of a file that holds several, counting from 0"),
        ("--start", "the start position that the request asked for"),
        ("--prompt-len", "prompt tokens, if the reply does not say"),
        ("--completion-len", "completion tokens, if the reply does not say"),
        ("--max-seq-len", "keep only the positions below N"),
    ]:
        command.add_argument(flag, type=int, metavar="N", help=meaning)
    add_layout_flags(command)
    command.add_argument("--allow-surplus", action="store_true", help="drop rows past the last token")
    command.add_argument("--on-missing", choices=["raise", "fill"], default="raise", help="fill: -1 for an absent part")
