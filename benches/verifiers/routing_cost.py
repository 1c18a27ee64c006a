"""What routing adds to one 32k-token response through the real InterceptionServer: CPU, and event-loop stalls."""

import argparse
import asyncio
import gc
import random
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median
from unittest.mock import patch

from conversation import Conversation, assert_exact_routing, intercepting, train_config
from qwen3_tokenizer import save_tokenizer
from renderers.qwen3 import Qwen3Renderer
from replay_server import RepeatingEngine, serving_elsewhere

from routed_experts.verifiers import install, uninstall

TOKENS = 32_768
TEMPLATE_TOKENS = 9
COMPLETION_LENGTHS = (1024, 8192)
WARM_UP_ROUNDS = 3


@dataclass(frozen=True)
class Client:
    name: str
    transport: str | None  # None is verifiers without the drop-in
    forms: tuple


UPSTREAM = Client("upstream", None, ("prime",))
CLIENTS = [
    UPSTREAM,
    Client("drop-in", "httpx", ("prime", "vllm")),
    Client("drop-in, aiohttp", "aiohttp", ("prime", "vllm")),
]


@dataclass
class Samples:
    cpu: list = field(default_factory=list)
    longest_callback: list = field(default_factory=list)


@contextmanager
def timing_callbacks():
    """Wall time, so that waiting for the GIL counts as a stall."""
    durations, run = [], asyncio.Handle._run

    def timed(handle):
        began = time.perf_counter()
        run(handle)
        durations.append(time.perf_counter() - began)

    with patch.object(asyncio.Handle, "_run", timed):
        yield durations


def rendering_once():
    """Tokenizing the prompt is the same work for every contender, and its noise would drown the differences."""
    render, rendered = Qwen3Renderer.render, []

    def remembered(*args, **kwargs):
        if not rendered:
            rendered.append(render(*args, **kwargs))
        return rendered[0]

    return patch.object(Qwen3Renderer, "render", remembered)


async def time_one_response(chat, text, samples):
    gc.collect()
    with timing_callbacks() as durations:
        await asyncio.sleep(0)
        began = time.process_time()
        await chat.say(text)
        samples.cpu.append(1e3 * (time.process_time() - began))
        samples.longest_callback.append(1e3 * max(durations))


def one_round(shuffler):
    """A client's runs stay together, so that a machine whose speed drifts treats routing on and off alike."""
    for client in shuffler.sample(CLIENTS, len(CLIENTS)):
        forms = [None, *client.forms]
        yield from ((client, form) for form in shuffler.sample(forms, len(forms)))


async def measure(engines, tokenizer_folder, text, rounds):
    results = {(client, form): Samples() for client in CLIENTS for form in (None, *client.forms)}
    shuffler = random.Random(0)
    async with AsyncExitStack() as stack:
        # A server keeps its model clients, so each transport needs its own.
        servers = {client: await stack.enter_async_context(intercepting()) for client in CLIENTS}
        for number in range(WARM_UP_ROUNDS + rounds):
            for client, form in one_round(shuffler):
                install(transport=client.transport) if client.transport else uninstall()
                chat = Conversation(*servers[client], train_config(engines[form].url, tokenizer_folder))
                await time_one_response(chat, text, results[client, form] if number >= WARM_UP_ROUNDS else Samples())
                if number == 0:
                    assert len(chat.trace.branches[0].token_ids) == TOKENS, len(chat.trace.branches[0].token_ids)
                    if form:
                        assert_exact_routing(chat.trace, engines[form])
                chat.end()
    return results


def report(results):
    def added_cpu(client, form):
        return median(on - off for on, off in zip(results[client, form].cpu, results[client, None].cpu, strict=True))

    print("| Client | Routing | CPU, ms | Added, ms | Of upstream's | Longest callback, ms | Of routing off |")
    print("|---|---|---|---|---|---|---|")
    for (client, form), samples in results.items():
        stall = median(samples.longest_callback)
        added = cpu_ratio = stall_ratio = ""
        if form:
            added = f"{added_cpu(client, form):.0f}"
            cpu_ratio = f"{added_cpu(client, form) / added_cpu(UPSTREAM, 'prime'):.2f}"
            pairs = zip(samples.longest_callback, results[client, None].longest_callback, strict=True)
            stall_ratio = f"{median(on / off for on, off in pairs):.2f}"
        cells = [
            client.name,
            form or "off",
            f"{median(samples.cpu):.0f}",
            added,
            cpu_ratio,
            f"{stall:.1f}",
            stall_ratio,
        ]
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        word, stop = save_tokenizer(folder).encode(" word<|im_end|>")
        for completion_len in COMPLETION_LENGTHS:
            # Upstream cannot read vLLM 0.35's logprobs, so every contender gets the older ones.
            model = {"layers": 48, "top_k": 8, "num_experts": 128, "older_logprobs": True}
            completion = [word] * (completion_len - 1) + [stop]
            engines = {form: RepeatingEngine(completion, form, **model) for form in (None, "prime", "vllm")}
            text = " word" * (TOKENS - completion_len - TEMPLATE_TOKENS)
            print(f"\n{TOKENS} tokens, {completion_len} of them sampled; 48 x 8 uint8; medians of {rounds} rounds\n")
            with serving_elsewhere(list(engines.values())), rendering_once():
                report(asyncio.run(measure(engines, folder, text, rounds)))


if __name__ == "__main__":
    main()
