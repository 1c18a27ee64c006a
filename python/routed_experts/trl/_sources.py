"""Where routing comes from: vLLM's replies, the policy's own `generate`, or the user's `rollout_func`."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object  # type: ignore[import-not-found]

from .. import AlignmentError, MissingRoutingError, MoeLayout, RoutingError, Sample, read
from ..torch import RouterReplay
from ._rollout import Rollout, Tokens, join_rows

# A source watches one turn of generation. It yields a function that is then called with the turn's prompts and
# completions, and gives a sample for each.
GetSamples = Callable[[list[Tokens], list[Tokens]], list[Sample]]

_COMPLETIONS_ROUTE, _GENERATE_ROUTE = "/v1/completions", "/inference/v1/generate"


@contextmanager
def watch_server(trainer: Any, replay: RouterReplay) -> Iterator[GetSamples]:
    """Keeps the replies that TRL's client gets, because the client drops their routing. Only rank 0 has one."""
    responses: list[Any] = []

    def keep(response: Any, **_: object) -> None:
        if response.ok and response.request.path_url.endswith((_COMPLETIONS_ROUTE, _GENERATE_ROUTE)):
            responses.append(response)

    def get_samples(prompts: list[Tokens], completions: list[Tokens]) -> list[Sample]:
        rows_by_rank = gather_object([join_rows(prompts, completions)])
        samples_by_rank: list[list[Sample]] = []
        failure: list[RoutingError | None] = [None]
        if trainer.accelerator.is_main_process:
            try:
                served = _read_responses(responses, replay.layout)
                samples_by_rank = [served.take(rows) for rows in rows_by_rank]
            except RoutingError as error:
                failure = [error]
        # Every rank raises, so that none is left waiting for its samples.
        if error_of_rank_0 := broadcast_object_list(failure)[0]:
            raise error_of_rank_0
        return _scatter(samples_by_rank, max(map(len, rows_by_rank)))

    is_client = trainer.accelerator.is_main_process
    hooks = trainer.vllm_generation.vllm_client.session.hooks["response"] if is_client else []
    hooks.append(keep)
    try:
        yield get_samples
    finally:
        hooks.remove(keep)


def _read_responses(responses: list[Any], layout: MoeLayout) -> Rollout:
    if not responses:
        raise MissingRoutingError("TRL sent no request to vLLM's own routes: use TRL 1.11 or later, and `vllm serve`")
    samples = []
    for response in responses:
        reply, request = read(response.content, layout=layout), response.request
        # The generate route does not repeat the prompt.
        prompt = json.loads(request.body)["token_ids"] if request.path_url.endswith(_GENERATE_ROUTE) else None
        samples += [reply.sample(choice, prompt_token_ids=prompt) for choice in reply.choices]
    if any(sample.routing_shape is None for sample in samples):
        raise MissingRoutingError("the server sent no routing: start vLLM with --enable-return-routed-experts")
    served = Rollout()
    served.add_turn(samples)
    return served


def _scatter(samples_by_rank: list[list[Sample]], rounds: int) -> list[Sample]:
    """Sends each rank its samples from rank 0, one a round, because NCCL stages all that it sends on the GPU."""
    if len(samples_by_rank) == 1:
        return samples_by_rank[0]
    outgoing, received = zip_longest(*samples_by_rank), []
    for _ in range(rounds):
        slot: list[Sample | None] = [None]
        torch.distributed.scatter_object_list(slot, list(next(outgoing, ())) or None, src=0)
        received += slot
    return [sample for sample in received if sample is not None]


@contextmanager
def watch_policy(trainer: Any, replay: RouterReplay) -> Iterator[GetSamples]:
    """Captures what the routers choose in `generate`, and the tokens that they choose it for."""
    inputs: list[torch.Tensor] = []

    def get_samples(prompts: list[Tokens], completions: list[Tokens]) -> list[Sample]:
        if not inputs or any(len(ids) != len(prompts) for ids in inputs):
            raise _unusual_decoding()
        fed, rows = _by_position(inputs).tolist(), _by_position(list(seen.passes)).short().cpu().numpy()
        samples = []
        for line, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            tokens = [*prompt, *completion]
            # Prompts are padded on the left, and a line that has finished runs on with the others.
            start = inputs[0].shape[1] - len(prompt)
            span = slice(start, start + len(tokens) - 1)
            if fed[line][span] != tokens[:-1]:
                raise _unusual_decoding()
            samples.append(Sample(tokens, rows[line, span]))
        return samples

    embeddings = trainer.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, args: inputs.append(args[0])), replay.capture() as seen:
        yield get_samples


def _by_position(passes: list[torch.Tensor]) -> torch.Tensor:
    """The prompts' pass, then the new token of each later pass. Without a cache, those repeat the older tokens."""
    return torch.cat([passes[0], *(later[:, -1:] for later in passes[1:])], dim=1)


def _unusual_decoding() -> AlignmentError:
    return AlignmentError(
        "generate did not run the prompts once and then one token a pass: "
        "remove beam search, assisted decoding, guidance and chunked prefill from generation_kwargs"
    )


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
