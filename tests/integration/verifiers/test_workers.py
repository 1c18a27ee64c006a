"""Rollouts in a real env server, whose broker spawns the worker."""

import asyncio
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import verifiers.v1 as vf
from conversation import assert_exact_routing
from installed import BEFORE_0_3, VERIFIERS
from verifiers.v1.serve.client import EnvClient

from routed_experts.verifiers import install, sample

PLUGINS = Path(__file__).with_name("plugins")
ON_ONE_VERSION = pytest.mark.skipif(str(VERIFIERS) != "0.4.0", reason="starting an env server is slow")


@pytest.fixture
def run_in_worker(config, tmp_path):
    async def run(taskset, log_setup=None, launcher=()):
        # The default runtime is a hosted sandbox.
        env = {"taskset": {"id": taskset}, "harness" if BEFORE_0_3 else "agent": {"runtime": {"type": "subprocess"}}}
        settings = tmp_path / "settings.pickle"
        settings.write_bytes(pickle.dumps({"config_data": env, "log_setup": log_setup}))
        path = os.pathsep.join(filter(None, [str(PLUGINS), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": path, "HOME": str(tmp_path)}  # the runtime works under HOME
        command = [*launcher, sys.executable, PLUGINS / "env_server.py", settings]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = await asyncio.wait_for(asyncio.to_thread(server.stdout.readline), 180)
                assert address.startswith("tcp://127.0.0.1:")
                return await asyncio.wait_for(roll_out(EnvClient(address.strip()), config), 180)
            finally:
                server.terminate()

    return run


async def roll_out(client, config):
    try:
        if BEFORE_0_3:
            return await client.run_rollout(0, config, "moe", vf.SamplingConfig())
        episode = await client.run(config, "moe", vf.SamplingConfig(), {"idx": 0, "prompt": "What day is it?"})
        return episode.traces[0]
    finally:
        await client.close()


async def test_run_reaches_the_worker(engine, run_in_worker):
    engine.form, engine.num_experts = "sglang", 512
    flags = ["--layout", f"{engine.layers},{engine.top_k},512", "--transport", "aiohttp"]
    trace = await run_in_worker("chat_taskset", launcher=[sys.executable, "-m", "routed_experts", "run", *flags, "--"])
    assert trace.num_turns == 3
    assert_exact_routing(trace, engine)
    assert trace.branches[0].routed_experts.dtype == "uint16"
    assert sample(trace.branches[0]).routing.padding == 1


@ON_ONE_VERSION
@pytest.mark.parametrize(("taskset", "log_setup"), [("installing_taskset", None), ("chat_taskset", install)])
async def test_rows_arrive_from_a_worker(engine, run_in_worker, taskset, log_setup):
    engine.num_experts = 512
    trace = await run_in_worker(taskset, log_setup)
    assert trace.num_turns == 3
    assert_exact_routing(trace, engine)


@ON_ONE_VERSION
async def test_a_worker_does_not_inherit_the_call(run_in_worker):
    trace = await run_in_worker("chat_taskset")
    assert trace.errors
    assert all(node.routed_experts is None for node in trace.nodes)
