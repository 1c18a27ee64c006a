"""The worker that vLLM's scheduler drives. It hands the experts to vLLM's capturer, as a GPU worker does.

It also appends what it really did to the file $GROUND_TRUTH, by a path that touches none of vLLM's routing code.
"""

import json
import os
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.forward_context import set_forward_context
from vllm.utils.network_utils import get_file_store_init_method
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from .model import Chunk, PagedModel

CACHE_SLOTS = 2**15
TOP_LOGPROBS = 2  # the most that a request can ask for


@dataclass
class Request:
    id: str
    token_ids: list[int]
    sampling: SamplingParams
    block_ids: list[int]
    computed: int  # how many tokens have their keys and values in the cache
    recorded: int = 0  # how many tokens have their experts in the ground truth


class CaptureSource(torch.nn.Module):
    """vLLM sets `capture_fn` on every module that has these two attributes."""

    def __init__(self, layer_id):
        super().__init__()
        self.layer_id = layer_id
        self.capture_fn = None


class Worker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        # Through a file, because the store that a colocated engine asks for listens on every address.
        init_distributed_environment(1, 0, get_file_store_init_method(), 0, "gloo")
        initialize_model_parallel(1, 1, backend="gloo")

    def load_model(self, **_):
        self.model = PagedModel(self.model_config.model)
        self.sources = torch.nn.ModuleList(CaptureSource(layer) for layer in self.model.moe_layers)
        self.connector = get_aux_output_connector(self.sources, self.vllm_config)
        # vLLM finds the connector here, and a colocated TRL the model.
        self.model_runner = SimpleNamespace(model=self.model, aux_output_connector=self.connector)
        self.generator = torch.Generator().manual_seed(self.model_config.seed)
        self.requests = {}

    def load_weights_from(self, path):
        """Stands in for the transfer of weights over NCCL."""
        self.model.load_weights(torch.load(path).items())

    def get_kv_cache_layer_configs(self):
        """Describes a cache of one layer. vLLM uses it only to count blocks: `PagedModel` holds the real one."""
        self.spec = AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=1, dtype=torch.float32
        )
        return {"model.layers.0.attn": FullAttentionManager.layer_config(self.spec)}

    def determine_available_memory(self):
        return self.spec.page_size_bytes * CACHE_SLOTS // self.spec.block_size

    def initialize_from_config(self, kv_cache_config):
        self.model.allocate(CACHE_SLOTS)
        self.connector.initialize_output_storage(kv_cache_config)

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self):
        """There is no encoder."""

    def execute_model(self, step):
        self._update_requests(step)
        self.connector.begin_step(step.aux_output_connector_metadata)
        if not step.num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT

        request_ids = list(step.num_scheduled_tokens)
        requests = [self.requests[request_id] for request_id in request_ids]
        chunks = [self._next_chunk(request, step.num_scheduled_tokens[request.id]) for request in requests]
        logits, experts = self.model(chunks)
        logprobs = logits.log_softmax(-1)

        sampled = []
        for request, chunk, scores in zip(requests, chunks, logprobs, strict=True):
            request.computed = len(chunk.slots)
            is_mid_prompt = request.computed < len(request.token_ids)
            sampled.append([] if is_mid_prompt else [self._sample(request, chunk, scores)])
        return ModelRunnerOutput(
            req_ids=request_ids,
            sampled_token_ids=sampled,
            logprobs=logprob_table(logprobs, sampled),
            aux_output_connector_output=self._capture(request_ids, chunks, experts, sampled),
        )

    def _update_requests(self, step):
        for request_id in step.finished_req_ids:
            self.requests.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = Request(
                new.req_id,
                list(new.prefill_token_ids),
                new.sampling_params,
                list(new.block_ids[0]),
                new.num_computed_tokens,
            )
        running = step.scheduled_cached_reqs
        for request_id, block_ids in zip(running.req_ids, running.new_block_ids, strict=True):
            if block_ids:
                self.requests[request_id].block_ids += block_ids[0]

    def _next_chunk(self, request, length):
        block_size, end = self.cache_config.block_size, request.computed + length
        slots = torch.tensor(request.block_ids)[:, None] * block_size + torch.arange(block_size)
        return Chunk(request.token_ids[request.computed : end], slots.flatten()[:end])

    def _sample(self, request, chunk, logprobs):
        """Samples a token, and records it with the tokens and experts that led to it. Only temperature applies."""
        if temperature := request.sampling.temperature:
            token = torch.multinomial((logprobs / temperature).softmax(-1), 1, generator=self.generator).item()
        else:
            token = logprobs.argmax().item()
        record = {
            "request": request.id,
            "is_first": request.recorded == 0,
            "inputs": request.token_ids[request.recorded :],
            "experts": self.model.experts[chunk.slots[request.recorded :]].tolist(),
            "token": token,
            "logprob": logprobs[token].item(),
        }
        with open(os.environ["GROUND_TRUTH"], "a") as file:
            print(json.dumps(record), file=file)
        request.recorded = len(request.token_ids)
        request.token_ids.append(token)
        return token

    def _capture(self, request_ids, chunks, experts, sampled):
        with set_forward_context(None, self.vllm_config):
            for source in self.sources:
                source.capture_fn(experts[:, source.layer_id])
        input_batch = SimpleNamespace(
            req_ids=request_ids,
            num_computed_tokens_np=np.array([chunk.start for chunk in chunks]),
            query_start_loc_np=np.cumsum([0] + [len(chunk.token_ids) for chunk in chunks]),
        )
        pending = self.connector.prepare_output(input_batch)
        num_sampled = np.array([len(tokens) for tokens in sampled])
        pending.enqueue_cpu_copy(num_sampled, num_rejected=np.zeros_like(num_sampled))
        return pending.process_output()


def logprob_table(logprobs, sampled):
    """A row for each request: its sampled token, then the likeliest ones. vLLM skips a row that sampled nothing."""
    tokens = torch.tensor([tokens or [0] for tokens in sampled])
    columns = torch.cat([tokens, logprobs.topk(TOP_LOGPROBS).indices], dim=1)
    ranks = (logprobs >= logprobs.gather(1, tokens)).sum(1)
    return LogprobsLists(columns.int().numpy(), logprobs.gather(1, columns).numpy(), ranks.numpy())
