"""From the socket to the array: aiohttp, with 16 replies of 32k tokens in flight. Linux only."""

import asyncio
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context

import aiohttp
import numpy as np
import pytest

import peers
import workload
from bench_memory import reset_peak, resident_bytes
from routed_experts import aread, from_response
from workload import LAYOUT

IN_FLIGHT, TOKENS, ROUNDS = 16, 32_768, 9


async def ours(form, response):
    return (await aread(response.content.iter_any(), layout=LAYOUT, size_hint=response.content_length)).routing()


async def ours_without_hint(form, response):
    return (await aread(response.content.iter_any(), layout=LAYOUT)).routing()


async def whole_body(form, response):
    return from_response(await response.read(), layout=LAYOUT)


async def python_pieces(form, response):
    return await peers.decode_pieces(form, response.content.iter_any(), response.content_length)


async def discard(form, response):
    async for _ in response.content.iter_any():
        pass


async def discard_and_fill(form, response):
    """The floor for any reader that also writes a result."""
    await discard(form, response)
    return np.ones((TOKENS, *peers.ROW), np.int16)


DECODERS = (ours, ours_without_hint, whole_body, python_pieces)
CLIENTS = (*DECODERS, discard, discard_and_fill)


def serve(form, connection):
    body = workload.Reply(form, TOKENS).body

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = IN_FLIGHT
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    connection.send(server.server_port)
    server.serve_forever()


async def fetch_all(client, form, url):
    async def fetch():
        async with session.get(url) as response:
            return await client(form, response)

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*(fetch() for _ in range(IN_FLIGHT)))


def run(client, form, url):
    # Not asyncio.run, which may format the repr of a large result.
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(fetch_all(client, form, url))
    finally:
        loop.close()


def peak_over_results(client, form, url):
    workload.age_allocator()
    before = reset_peak()
    results = run(client, form, url)
    return (resident_bytes("VmHWM") - before) / sum(result.nbytes for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", ["vllm", "sglang"])
def test_socket(report, form):
    context = get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    server = context.Process(target=serve, args=(form, sender))
    server.start()
    try:
        url, expected = f"http://127.0.0.1:{receiver.recv()}/", workload.reply(form, TOKENS).expected
        for client in DECODERS:
            assert all(np.array_equal(result, expected) for result in run(client, form, url)), client.__name__
        seconds = {client: [] for client in CLIENTS}
        for turn in range(ROUNDS):
            for client in CLIENTS[turn % len(CLIENTS) :] + CLIENTS[: turn % len(CLIENTS)]:
                workload.touch_memory()
                began = time.process_time()
                run(client, form, url)
                seconds[client].append((time.process_time() - began) / IN_FLIGHT)
        medians = {client: statistics.median(times) for client, times in seconds.items()}
        for client, median in medians.items():
            line = f"{client.__name__:<18} {median * 1e3:6.1f} ms of CPU = {median / medians[ours]:.2f}x"
            if client in DECODERS:
                with ProcessPoolExecutor(1, context) as process:
                    line += f", peak {process.submit(peak_over_results, client, form, url).result():.2f}x the results"
            report(line)
    finally:
        server.kill()
        server.join()
