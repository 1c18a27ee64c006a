"""A progress bar on standard error, for long input on a terminal."""

import os
import sys
import time
from collections.abc import Iterable
from typing import Self

_LONG_SECONDS = 0.5
_LONG_BYTES = 32 << 20
_WIDTH = 30


class Progress:
    def __init__(self, names: Iterable[str]) -> None:
        self._total = sum(os.path.getsize(name) for name in names if os.path.isfile(name))
        self._done = 0
        self._began = time.monotonic()
        self._is_shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def advance(self, size: int) -> None:
        self._done += size

    def show(self) -> None:
        is_long = self._total >= _LONG_BYTES or time.monotonic() - self._began >= _LONG_SECONDS
        if not (is_long and sys.stderr is not None and sys.stderr.isatty()):
            return
        line = f"{self._done / 1e6:.0f} MB"
        if 0 < self._done <= self._total:  # standard input has no known size
            share = self._done / self._total
            line = f"[{'#' * int(share * _WIDTH):.<{_WIDTH}}] {share:4.0%}  {line}"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
        self._is_shown = True

    def hide(self) -> None:
        if self._is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_shown = False
