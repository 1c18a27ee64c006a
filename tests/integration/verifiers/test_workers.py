"""Rollouts in a real env server, whose broker spawns the worker."""

import asyncio
import multiprocessing

import pytest
import verifiers.v1 as vf
from conversation import assert_exact_routing
from verifiers.v1.serve.client import EnvClient
from verifiers.v1.serve.pool import serve_env

from routed_experts.verifiers import install


@pytest.fixture
def run_in_worker(config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # the subprocess runtime works under it

    async def run(taskset, log_setup=None):
        spawn = multiprocessing.get_context("spawn")
        addresses = spawn.Queue()
        # The default runtime is a hosted sandbox.
        env = {"taskset": {"id": taskset}, "agent": {"runtime": {"type": "subprocess"}}}
        settings = {"address": "tcp://127.0.0.1:0", "address_queue": addresses, "log_setup": log_setup}
        broker = spawn.Process(target=serve_env, kwargs={"max_workers": 2, "config_data": env, **settings})
        broker.start()
        try:
            client = EnvClient(await asyncio.to_thread(addresses.get, timeout=120))
            try:
                task = {"idx": 0, "prompt": "What day is it?"}
                episode = await asyncio.wait_for(client.run(config, "moe", vf.SamplingConfig(), task), 180)
            finally:
                await client.close()
        finally:
            broker.terminate()
            broker.join()
        return episode.traces[0]

    return run


@pytest.mark.parametrize(("taskset", "log_setup"), [("installing_taskset", None), ("chat_taskset", install)])
async def test_rows_arrive_from_a_worker(engine, run_in_worker, taskset, log_setup):
    engine.num_experts = 512
    trace = await run_in_worker(taskset, log_setup)
    assert trace.num_turns == 3
    assert_exact_routing(trace, engine)


async def test_a_worker_does_not_inherit_the_call(run_in_worker):
    trace = await run_in_worker("chat_taskset")
    assert trace.calls[0].error.type == "MalformedGenerateResponseError"
