"""A mock of `vllm serve --enable-return-routed-experts`, so that TRL's server mode runs on a CPU.

No code of vLLM runs here. Import it before TRL. It listens on loopback, samples from a transformers Qwen3-MoE model,
takes the trainer's weight updates, and answers in vLLM's JSON. It does not use routed_experts.
"""

import base64
import io
import json
import os
import sys
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report their use otherwise

import numpy as np
import torch

Json = dict[str, Any]


class Completion(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    routing: np.ndarray  # a row for each token of prompt and completion, but for the last


class Server(HTTPServer):
    """Serves `model` at `url` within a `with` block."""

    current: "Server"  # the one that gets the trainer's weights

    def __init__(self, model: Any, *, return_routed_experts: bool = True) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.return_routed_experts = model.eval(), return_routed_experts
        self.random = torch.Generator().manual_seed(0)
        self._chosen: list[torch.Tensor] = []
        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, args: self._chosen.append(args[1]))

    def __enter__(self) -> "Server":
        Server.current = self
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    @torch.no_grad()
    def sample(self, prompts: list[list[int]], max_tokens: int) -> list[Completion]:
        """One completion of each prompt, at temperature 1."""
        width, eos = max(map(len, prompts)), self.model.config.eos_token_id
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        cache, tokens, logprobs, rows = None, [], [], []
        for _ in range(max_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
            rows.append(torch.stack(self._chosen, dim=1).unflatten(0, ids.shape))
            self._chosen.clear()
            scores = output.logits[:, -1].float().log_softmax(-1)
            ids = torch.multinomial(scores.exp(), 1, generator=self.random)
            cache, mask = output.past_key_values, torch.cat([mask, torch.ones_like(ids)], dim=1)
            tokens.append(ids)
            logprobs.append(scores.gather(1, ids))
        completions = []
        for prompt, new, scores, routing in zip(
            prompts, torch.cat(tokens, 1).tolist(), torch.cat(logprobs, 1).tolist(), torch.cat(rows, 1), strict=True
        ):
            end = new.index(eos) + 1 if eos in new else max_tokens
            own_rows = routing[width - len(prompt) : width + end - 1].numpy().astype(np.uint8)
            completions.append(Completion(new[:end], scores[:end], own_rows))
        return completions

    def choice(self, index: int, completion: Completion) -> Json:
        """The fields that a choice has on every route."""
        file = io.BytesIO()
        np.save(file, completion.routing)
        return {
            "index": index,
            "finish_reason": "stop" if completion.token_ids[-1] == self.model.config.eos_token_id else "length",
            "token_ids": completion.token_ids,
            "routed_experts": base64.b64encode(file.getvalue()).decode() if self.return_routed_experts else None,
        }

    def answer(self, route: str, request: Json) -> Json:
        if route == "/v1/completions":
            prompts = [prompt for prompt in request["prompt"] for _ in range(request["n"])]
            choices = []
            for index, completion in enumerate(self.sample(prompts, request["max_tokens"])):
                logprobs = {
                    "tokens": [f"token_id:{token}" for token in completion.token_ids],
                    "token_logprobs": completion.logprobs,
                    "top_logprobs": [None] * len(completion.logprobs),
                }
                choices.append(
                    self.choice(index, completion) | {"prompt_token_ids": prompts[index], "logprobs": logprobs}
                )
            return {"object": "text_completion", "choices": choices}
        model_config = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        return {
            "/v1/models": {"data": [{"id": "stand-in"}]},
            "/server_info": {"vllm_config": {"weight_transfer_config": {}, "model_config": model_config}},
            "/get_world_size": {"world_size": 1},
        }.get(route, {})


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        body = json.dumps(self.server.answer(self.path.partition("?")[0], request)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_: object) -> None:
        pass


def receive_weights(iterator: Iterable[tuple[str, torch.Tensor]], **_: object) -> None:
    # A sharded trainer frees each weight as it gathers the next.
    Server.current.model.load_state_dict({name: weight.clone() for name, weight in iterator})


def stand_in_for_the_vllm_package() -> None:
    """Provides the names that TRL imports from vLLM. Weights are copied in this process, in place of NCCL."""
    engine = SimpleNamespace(trainer_init=lambda _: None, trainer_send_weights=receive_weights)
    transfer = "vllm.distributed.weight_transfer"
    modules = {
        "vllm": {"__version__": "0.35.0", "LLM": None, "RequestOutput": None, "SamplingParams": None},
        "vllm.sampling_params": {"StructuredOutputsParams": None},
        "vllm.utils.network_utils": {"get_ip": lambda: "127.0.0.1", "get_open_port": None},
        f"{transfer}.nccl_common": {"trainer_init": engine.trainer_init},
        f"{transfer}.nccl_engine": {"NCCLWeightTransferEngine": engine, "NCCLTrainerSendWeightsArgs": dict},
        f"{transfer}.packed_tensor": {"packed_nccl_broadcast_producer": receive_weights},
    }
    for name, members in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members, __spec__=ModuleSpec(name, None))

    from trl.generation.vllm_client import VLLMClient

    # TRL refuses a CPU here. Given "cuda" without an index, it touches no GPU.
    connect = VLLMClient.init_communicator
    VLLMClient.init_communicator = lambda client, device: connect(client, "cuda")


stand_in_for_the_vllm_package()
