"""Takes routing from the policy's own `generate`, when TRL samples without vLLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import AlignmentError, Sample
from ..torch import RouterReplay
from ..torch._survey import unwrap
from ._rollout import GetSamples, Tokens


@contextmanager
def watch_policy(trainer: Any, replay: RouterReplay) -> Iterator[GetSamples]:
    """Captures what the routers choose in `generate`, and the tokens that they choose it for."""
    inputs: list[torch.Tensor] = []

    def get_samples(prompts: list[Tokens], completions: list[Tokens]) -> list[Sample]:
        if not inputs or any(len(ids) != len(prompts) for ids in inputs):
            raise _unusual_decoding()
        fed, experts = _by_position(inputs).tolist(), _by_position(list(seen.passes)).short().cpu().numpy()
        samples = []
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            tokens = [*prompt, *completion]
            # Prompts are padded on the left, and a row that has finished runs on with the others.
            start = inputs[0].shape[1] - len(prompt)
            span = slice(start, start + len(tokens) - 1)
            if fed[row][span] != tokens[:-1]:
                raise _unusual_decoding()
            samples.append(Sample(tokens, experts[row, span]))
        return samples

    def keep_input(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.append(args[0] if args else kwargs["input_ids"])

    with unwrap(trainer.model).register_forward_pre_hook(keep_input, with_kwargs=True), replay.capture() as seen:
        yield get_samples


def _by_position(passes: list[torch.Tensor]) -> torch.Tensor:
    """The prompts' pass, then the new token of each later pass. Without a cache, those repeat the older tokens."""
    return torch.cat([passes[0], *(later[:, -1:] for later in passes[1:])], dim=1)


def _unusual_decoding() -> AlignmentError:
    return AlignmentError(
        "generate did not run the prompts once and then one token a pass: "
        "remove beam search, assisted decoding, guidance and chunked prefill from generation_kwargs"
    )
