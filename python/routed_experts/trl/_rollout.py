"""Finds the sample of each of the trainer's rows, by its tokens."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .. import AlignmentError, Sample

Tokens = Sequence[int]


def as_bytes(*parts: ArrayLike) -> bytes:
    """Token ids in the form in which one sequence is fastest to test as a prefix of another."""
    return b"".join(np.asarray(part, dtype=np.int32).tobytes() for part in parts)


def join_rows(prompts: Iterable[Tokens], completions: Iterable[Tokens]) -> list[bytes]:
    """The whole tokens of each row."""
    return [as_bytes(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]


class Rollout:
    """The samples of one generated batch: for each conversation, that of its latest turn."""

    def __init__(self) -> None:
        self._held: list[tuple[bytes, Sample]] = []

    def add_turn(self, samples: Iterable[Sample]) -> None:
        """A later turn covers its whole conversation, so it replaces the sample that it continues."""
        turn = [(as_bytes(sample.token_ids), sample) for sample in samples]
        for tokens, _ in turn:
            earlier = [index for index, (held, _) in enumerate(self._held) if tokens.startswith(held)]
            if earlier:
                del self._held[max(earlier, key=self._length)]
        self._held += turn

    def take(self, rows: Iterable[bytes]) -> list[Sample]:
        """Removes one sample for each row. Equal rows get theirs in order, and TRL may have cut a row's end."""
        taken = []
        for number, row in enumerate(rows):
            covering = [index for index, (held, _) in enumerate(self._held) if held.startswith(row)]
            if not covering:
                raise AlignmentError(
                    f"no sample holds the tokens of completion {number}. A sample must hold the prompt's ids and then "
                    "the completion's, as the trainer gets them. With a server, a group's rows must have one prompt"
                )
            taken.append(self._held.pop(min(covering, key=self._length))[1])
        return taken

    def _length(self, index: int) -> int:
        return len(self._held[index][0])
