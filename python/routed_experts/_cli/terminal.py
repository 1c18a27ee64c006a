"""Printing text that others wrote, such as file names and servers' messages."""

import sys
import unicodedata
from typing import TextIO


def say(line: str, file: TextIO | None = None) -> None:
    """Prints one line. What could drive the terminal, or what it cannot encode, is shown as an escape such as \\x1b."""
    file = file or sys.stdout
    if not line.isprintable():
        line = "".join(char if _is_harmless(char) else ascii(char)[1:-1] for char in line)
    encoding = file.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=file)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _is_harmless(char: str) -> bool:
    return char.isprintable() or unicodedata.category(char) == "Zs"  # spaces of any width
