"""Takes routing from vLLM, as a server or colocated with the trainer. TRL itself drops it in both modes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from itertools import zip_longest
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import broadcast_object_list, gather_object  # type: ignore[import-untyped]

from .. import MissingRoutingError, MoeLayout, RoutingError, Sample, read
from ..torch import RouterReplay
from ._rollout import GetSamples, Rollout, Tokens, join_rows

_COMPLETIONS_ROUTE, _GENERATE_ROUTE = "/v1/completions", "/inference/v1/generate"

Calls = list[tuple[dict[str, Any], Any]]  # each call's keyword arguments, and its result


def colocated_engine_returns_routing() -> AbstractContextManager[object]:
    """Goes around a trainer's constructor. vLLM takes the option only as it starts, and TRL has no setting for it."""
    module = import_module("trl.generation.vllm_generation")
    if (engine_class := getattr(module, "LLM", None)) is None:  # vLLM is not installed
        return nullcontext()

    def start(*args: Any, **options: Any) -> Any:
        if options.get("tensor_parallel_size", 1) > 1:
            raise RoutingError(
                "in a colocated vLLM, only the first rank of a tensor-parallel group stores routing, and the others "
                'fail: set vllm_tensor_parallel_size=1, or vllm_mode="server"'
            )
        return engine_class(*args, **options | {"enable_return_routed_experts": True})

    return patch.object(module, "LLM", start)


@contextmanager
def watch_colocated(trainer: Any, replay: RouterReplay) -> Iterator[GetSamples]:
    """Keeps the outputs of this rank's own engine, so nothing is sent between ranks."""

    def get_samples(prompts: list[Tokens], completions: list[Tokens]) -> list[Sample]:
        replies = (read(output, layout=replay.layout) for _, outputs in calls for output in outputs)
        return Rollout(sample for reply in replies for sample in reply.samples()).take(join_rows(prompts, completions))

    with _recording(trainer.vllm_generation.llm, "generate") as calls:
        yield get_samples


@contextmanager
def watch_server(trainer: Any, replay: RouterReplay) -> Iterator[GetSamples]:
    """Keeps the replies that TRL's client gets. Only rank 0 has a client, so it sends the others their samples."""

    def get_samples(prompts: list[Tokens], completions: list[Tokens]) -> list[Sample]:
        rows_by_rank = gather_object([join_rows(prompts, completions)])
        samples_by_rank: list[list[Sample]] = []
        failure: list[RoutingError | None] = [None]
        if trainer.accelerator.is_main_process:
            try:
                served = _read_replies(posts, generates, replay.layout)
                samples_by_rank = [served.take(rows) for rows in rows_by_rank]
            except RoutingError as error:
                failure = [error]
        # Every rank raises, so that none is left waiting for its samples.
        if error_of_rank_0 := broadcast_object_list(failure)[0]:
            raise error_of_rank_0
        return _scatter(samples_by_rank, max(map(len, rows_by_rank)))

    if not trainer.accelerator.is_main_process:
        yield get_samples
        return
    client = trainer.vllm_generation.vllm_client
    with _recording(client.session, "post") as posts, _recording(client, "generate") as generates:
        yield get_samples


@contextmanager
def _recording(owner: object, method: str) -> Iterator[Calls]:
    calls: Calls = []
    original = getattr(owner, method)

    def record(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        calls.append((kwargs, result))
        return result

    with patch.object(owner, method, record):
        yield calls


def _read_replies(posts: Calls, generates: Calls, layout: MoeLayout) -> Rollout:
    routes = (_COMPLETIONS_ROUTE, _GENERATE_ROUTE)
    answered = [(post["json"], response) for post, response in posts if response.request.path_url.endswith(routes)]
    if not answered:
        raise MissingRoutingError("TRL sent no request to vLLM's own routes: use TRL 1.11 or later, and `vllm serve`")
    # Requests with images go out from threads. Equal tokens can stand for other images, so put them back in order.
    images = [features for arguments, _ in generates for features in arguments.get("features") or ()]
    order = {id(features): index for index, features in enumerate([*images, None])}
    answered.sort(key=lambda pair: order[id(pair[0].get("features"))])
    samples: list[Sample] = []
    for request, response in answered:
        # Only a request to the generate route has `token_ids`, and only its reply does not repeat the prompt.
        samples += read(response.content, layout=layout).samples(prompt_token_ids=request.get("token_ids"))
    return Rollout(samples)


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
