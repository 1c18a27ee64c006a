"""Finds the sample of each of the trainer's rows, by its tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import AlignmentError, MissingRoutingError, Sample

Tokens = Sequence[int]
# Each `watch_*` context manager goes around one turn of generation, and yields a function of this type. It is then
# called with the turn's prompts and completions, and returns a sample for each.
GetSamples = Callable[[list[Tokens], list[Tokens]], list[Sample]]


def join_rows(prompts: Iterable[Tokens], completions: Iterable[Tokens]) -> list[bytes]:
    """Each row's token ids as a `Sample` stores them. Bytes are quick to look up, and to test as a prefix."""
    rows = zip(prompts, completions, strict=True)
    return [np.array([*prompt, *completion], dtype=np.int32).tobytes() for prompt, completion in rows]


def has_routing(sample: Sample) -> bool:
    """Whether it has a real row. A server that captured nothing sends zeros, which only a top-1 router could choose."""
    parts = (np.asarray(part)[: len(part) - part.padding] for part in sample.routing_parts)
    return any(ids.size and ids.max() > (0 if ids.shape[2] > 1 else -1) for ids in parts)


class Rollout:
    """The samples of one generated batch: for each conversation, that of its latest turn."""

    def __init__(self, first_turn: Iterable[Sample] = ()) -> None:
        self._by_tokens: dict[bytes, list[Sample]] = {}
        self.add_turn(first_turn)

    def add_turn(self, samples: Iterable[Sample]) -> None:
        """A later turn covers its whole conversation, so it replaces the sample that it continues."""
        turn = [(sample.token_ids.tobytes(), sample) for sample in samples]
        for tokens, _ in turn:
            if earlier := [other for other in self._by_tokens if tokens.startswith(other)]:
                self._pop(max(earlier, key=len))
        for tokens, sample in turn:
            self._by_tokens.setdefault(tokens, []).append(sample)

    def take(self, rows: Iterable[bytes]) -> list[Sample]:
        """Removes one sample for each row. Equal rows get theirs in order, and TRL may have cut a row's end."""
        taken = []
        for number, row in enumerate(rows):
            covering = [row] if row in self._by_tokens else [ids for ids in self._by_tokens if ids.startswith(row)]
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


def samples_of_rollout(output: Mapping[str, Any]) -> list[Sample]:
    """The samples that a `rollout_func` returned."""
    samples, count = output.get("samples"), len(output["completion_ids"])
    if not isinstance(samples, list | tuple) or not all(isinstance(sample, Sample) for sample in samples):
        raise MissingRoutingError(
            'rollout_func must also return "samples": a list with a Sample for each completion, '
            "such as routed_experts.read(body).sample() gives"
        )
    if len(samples) != count:
        raise AlignmentError(f'rollout_func returned {count} completions, but {len(samples)} "samples"')
    return list(samples)
