"""Finds the sample of each of the trainer's rows, by its tokens."""

from collections.abc import Iterable, Sequence

import numpy as np

from .. import AlignmentError, Sample

Tokens = Sequence[int]


def join_rows(prompts: Iterable[Tokens], completions: Iterable[Tokens]) -> list[bytes]:
    """Each row's token ids as a `Sample` stores them. Bytes are quick to look up, and to test as a prefix."""
    rows = zip(prompts, completions, strict=True)
    return [np.array([*prompt, *completion], dtype=np.int32).tobytes() for prompt, completion in rows]


class Rollout:
    """The samples of one generated batch: for each conversation, that of its latest turn."""

    def __init__(self) -> None:
        self._by_tokens: dict[bytes, list[Sample]] = {}

    def add_turn(self, samples: Iterable[Sample]) -> None:
        """A later turn covers its whole conversation, so it replaces the sample that it continues."""
        turn = [(sample.token_ids.tobytes(), sample) for sample in samples]
        for tokens, _ in turn:
            if earlier := [held for held in self._by_tokens if tokens.startswith(held)]:
                self._pop(max(earlier, key=len))
        for tokens, sample in turn:
            self._by_tokens.setdefault(tokens, []).append(sample)

    def take(self, rows: Iterable[bytes]) -> list[Sample]:
        """Removes one sample for each row. Equal rows get theirs in order, and TRL may have cut a row's end."""
        taken = []
        for number, row in enumerate(rows):
            covering = [row] if row in self._by_tokens else [held for held in self._by_tokens if held.startswith(row)]
            if not covering:
                raise AlignmentError(
                    f"no sample holds the tokens of completion {number}. A sample must hold the prompt's ids and then "
                    "the completion's, as the trainer gets them. With a server, a group's rows must have one prompt"
                )
            taken.append(self._pop(min(covering, key=len)))
        return taken

    def _pop(self, tokens: bytes) -> Sample:
        sample = self._by_tokens[tokens].pop(0)
        if not self._by_tokens[tokens]:
            del self._by_tokens[tokens]
        return sample
