"""Blocks, threads, tasks and copies in any order give the gradients of one plain pass after another."""

import asyncio
import copy
import cProfile
import gc
import random
import threading
import weakref
from contextlib import ExitStack

import pytest
import torch
from families import tiny_model
from torch.overrides import _get_current_function_mode
from training import (
    CHECKPOINTING,
    assert_close,
    assert_identical,
    foreign_samples,
    loss_of,
    on_a_new_thread,
    on_device,
    random_tokens,
    run,
    take_gradients,
    unguarded,
)

import routed_experts as rx


@pytest.fixture
def cases(model, replay):
    """Two routings for the same tokens, so that no check of tokens can tell them apart, and the output of each."""
    tokens, first = foreign_samples(1, replay.layout)
    second = [
        rx.Sample(line, other.routing) for line, other in zip(tokens, foreign_samples(2, replay.layout)[1], strict=True)
    ]
    outputs = {"free": run(model, tokens)}
    for name, samples in (("first", first), ("second", second)):
        with replay.force(samples):
            outputs[name] = run(model, tokens)

    def routing_now():
        output = run(model, tokens)
        (name,) = (name for name, expected in outputs.items() if torch.equal(output, expected))
        return name

    return first, second, routing_now


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_events(seed):
    draw = random.Random(seed)
    model, plain = (tiny_model("qwen3_moe", num_hidden_layers=2) for _ in range(2))
    CHECKPOINTING[list(CHECKPOINTING)[seed % len(CHECKPOINTING)]](model)
    layout, tokens = unguarded(model).layout, random_tokens(0)
    routings = [
        [rx.Sample(line, other.routing) for line, other in zip(tokens, foreign_samples(n, layout)[1], strict=True)]
        for n in range(3)
    ]
    blocks, pending, passes, captures = [], [], [], []

    def leave(stack):
        try:
            stack.close()
        except rx.RoutingError as error:
            if "nothing was replayed" not in str(error):
                raise

    def somewhere(function):
        return on_a_new_thread(function) if draw.random() < 0.5 else function()

    for event in draw.choices(["force", "capture", "leave", "forward", "backward", "copy"], [3, 1, 3, 5, 3, 1], k=24):
        if event == "force":
            blocks.append((ExitStack(), draw.choice(routings), None))
            blocks[-1][0].enter_context(unguarded(model).force(blocks[-1][1]))
        elif event == "capture":
            stack = ExitStack()
            captures.append([stack.enter_context(unguarded(model).capture()), 0])
            blocks.append((stack, None, captures[-1]))
        elif event == "leave" and blocks:
            leave(blocks.pop(draw.randrange(len(blocks)))[0])
        elif event == "forward":
            pending.append(somewhere(lambda: loss_of(run(model, tokens))) * (len(passes) + 1))
            passes.append(next((samples for _, samples, _ in reversed(blocks) if samples), None))
            for _, _, capture in blocks:
                if capture:
                    capture[1] += 1
        elif event == "backward" and pending:
            somewhere(pending.pop(draw.randrange(len(pending))).backward)
        elif event == "copy":
            clone = copy.deepcopy(model)
            output = somewhere(lambda clone=clone: run(clone, tokens))
            loss_of(output).backward()
            assert_identical(output, run(plain, tokens))
    while blocks:
        leave(blocks.pop()[0])
    if pending:
        sum(pending).backward()

    for weight, samples in enumerate(passes, start=1):
        with unguarded(plain).force(samples) if samples else ExitStack():
            (loss_of(run(plain, tokens)) * weight).backward()
    assert_close(take_gradients(model), take_gradients(plain))
    assert [len(seen.passes) for seen, _ in captures] == [count for _, count in captures]
    assert unguarded(model).metrics() == pytest.approx(unguarded(plain).metrics())


def test_each_task_has_its_own_block(replay, cases):
    first, second, routing_now = cases

    async def forcing(samples, turns):
        with replay.force(samples):
            for _ in range(turns):
                await asyncio.sleep(0)
            return routing_now()

    async def bystander():
        await asyncio.sleep(0)
        return routing_now()

    async def main():
        return *await asyncio.gather(forcing(first, 2), forcing(second, 3), bystander()), routing_now()

    assert (*asyncio.run(main()), routing_now()) == ("first", "second", "free", "free", "free")


def test_a_task_that_outlives_its_block_runs_free(replay, cases):
    first, _, routing_now = cases

    async def later():
        return routing_now()

    async def main():
        with replay.force(first):
            inside, outside = await asyncio.create_task(later()), asyncio.create_task(later())
        return inside, await outside

    assert asyncio.run(main()) == ("first", "free")


def test_a_worker_thread_never_runs_free(replay, cases):
    first, second, routing_now = cases

    def capturing():
        with replay.capture():
            return routing_now()

    with replay.force(first):
        assert on_a_new_thread(routing_now) == on_a_new_thread(capturing) == "first"

    async def through_a_thread(samples, all_inside):
        with replay.force(samples):
            await all_inside.wait()
            with pytest.raises(rx.RoutingError, match="several other threads or tasks"):
                on_a_new_thread(routing_now)
            await all_inside.wait()
            return await asyncio.to_thread(routing_now)

    async def main():
        all_inside = asyncio.Barrier(2)
        return await asyncio.gather(through_a_thread(first, all_inside), through_a_thread(second, all_inside))

    assert asyncio.run(main()) == ["first", "second"]


def test_two_threads_inside_the_model_at_once(model, replay, cases):
    first, second, routing_now = cases
    in_step, results = threading.Barrier(2, timeout=60), {}

    def wait_for_the_other(*_):
        in_step.wait()

    for layer in model.model.layers:
        layer.register_forward_pre_hook(wait_for_the_other)

    def work(name, samples):
        with replay.force(samples):
            results[name] = routing_now()

    thread = threading.Thread(target=work, args=("first", first))
    thread.start()
    work("second", second)
    thread.join()
    assert results == {"first": "first", "second": "second"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("is_forced", [False, True])
def test_a_pass_that_was_interrupted_leaves_nothing_behind(model, replay, cases, error, is_forced):
    first, second, routing_now = cases

    def interrupt(*_):
        raise error

    replay.metrics()
    with model.model.layers[2].mlp.gate.register_forward_pre_hook(interrupt), pytest.raises(error):  # noqa: SIM117
        with replay.force(first) if is_forced else ExitStack():
            routing_now()
    assert _get_current_function_mode() is None
    assert replay.metrics() == {}
    with replay.force(second):
        model.model(on_device([sample.token_ids.tolist() for sample in second]))
        assert replay.metrics()
        assert routing_now() == "second"
    assert routing_now() == "free"


def test_every_handle_shares_one_attachment(model, cases):
    first, _, routing_now = cases
    calls, tokens = [], on_device([sample.token_ids.tolist() for sample in first])
    with unguarded(model).capture() as free:
        run(model, tokens)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    unguarded(model).metrics()
    with unguarded(model.model).force(first), unguarded(model).capture() as seen:
        gc.collect()
        assert routing_now() == "first"
    assert len(calls) == 1  # no handle probed the model again
    assert_identical(seen.ids[:, :, 1], free.ids[:, :, 1])  # the first router's own choice
    assert unguarded(model).metrics()["routing/router_mismatch"] > 0.5

    other = unguarded(model)
    unguarded(model).remove()
    with pytest.raises(rx.RoutingError, match="removed"), other.force(first):
        pass
    with unguarded(model).force(first):
        assert routing_now() == "first"


def test_a_new_handle_in_each_of_200_steps_costs_the_same(model):
    """Counts calls, which no busy machine can disturb."""
    tokens, samples = foreign_samples(1, rx.MoeLayout.from_config(model.config))

    def step():
        with unguarded(model).force(samples):
            return run(model, tokens)

    def calls_in_a_step():
        gc.collect()
        with cProfile.Profile() as profile:
            step()
        return sum(entry.callcount for entry in profile.getstats())

    expected, calls = step(), []
    for _ in range(2):
        for _ in range(100):
            assert_identical(step(), expected)
        calls.append(calls_in_a_step())
    assert calls[1] <= calls[0]


def test_a_handle_that_is_copied_with_its_model_forces_nothing(model, replay, cases):
    clone, handle = copy.deepcopy((model, replay))
    with pytest.raises(rx.RoutingError, match="is a copy"), handle.force(cases[0]):
        pass
    with unguarded(clone).force(cases[0]):
        run(clone, random_tokens(1))
        assert cases[2]() == "free"


def test_a_model_that_is_dropped_is_freed_at_once():
    model = tiny_model("qwen3_moe")
    replay = unguarded(model)
    gc.collect()
    weight = weakref.ref(model.model.layers[0].mlp.gate.weight)
    del model
    assert weight() is None
    replay.remove()
