"""GRPO for an agent, under router replay: episodes against a server, a file of rollouts, and a training step.

    vllm serve Qwen/Qwen3-30B-A3B --enable-return-routed-experts --reasoning-parser qwen3
    python examples/agent_grpo.py http://127.0.0.1:8000 Qwen/Qwen3-30B-A3B --steps 2

The agent guesses a number, and a tool answers each guess. Replace `play` and `check_guess` with your own task.
A real run also sends the new weights to the server after each step. That differs by server, so it is left out here.

Needs torch, transformers and `pip install routed-experts[parquet]`.
"""

import argparse
import json
import random
import re
import statistics
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM

import routed_experts as rx
from routed_experts.torch import RouterReplay, model_inputs

HIGHEST = 20
TASK = f"Guess my number, from 1 to {HIGHEST}. Answer with one number, and I will say higher or lower."
CLIP = 0.2


def post(url: str, body: dict[str, Any]) -> Any:
    try:
        return urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}))
    except HTTPError as error:
        raise RuntimeError(f"{url}: {error}: {error.read().decode()}") from None


def chat(args: argparse.Namespace, layout: rx.MoeLayout, trajectory: rx.Trajectory, messages: list[Any]) -> Any:
    """Adds one turn to the trajectory, and returns the assistant's message."""
    conversation = {"model": args.model, "messages": messages}
    with post(f"{args.url}/tokenize", conversation) as response:
        prompt = json.load(response)["tokens"]
    start = trajectory.next_start(prompt)
    request = {
        **conversation,
        "max_tokens": args.max_tokens,
        # Sample from the very distribution that is trained, whatever the model's own defaults are.
        **{"temperature": 1.0, "top_p": 1.0, "top_k": -1},
        **{"logprobs": True, "return_token_ids": True, "routed_experts_prompt_start": start},
        **{"return_routed_experts": True, "routed_experts_start_len": start},  # for SGLang
    }
    with post(f"{args.url}/v1/chat/completions", request) as response:
        reply = rx.read(response, layout=layout)
    trajectory.add(reply.sample(start=start, prompt_token_ids=prompt, required=True))
    return reply.json()["choices"][0]["message"]


def check_guess(text: str, secret: int) -> str:
    """The tool."""
    numbers = re.findall(r"\d{1,9}", text)
    if not numbers:
        return "Answer with one number."
    guess = int(numbers[-1])
    return "correct" if guess == secret else "higher" if guess < secret else "lower"


def play(args: argparse.Namespace, layout: rx.MoeLayout, secret: int) -> tuple[list[rx.Sample], float]:
    """One episode's samples and its reward. There are several samples if the chat template rewrote history."""
    trajectory, messages = rx.Trajectory(layout), [{"role": "user", "content": TASK}]
    for turn in range(args.turns):
        message = chat(args, layout, trajectory, messages)
        answer = check_guess(message["content"] or "", secret)
        if answer == "correct":
            return trajectory.samples(), 1 - turn / args.turns
        messages += [message, {"role": "user", "content": answer}]
    return trajectory.samples(), 0.0


def rollouts(args: argparse.Namespace, layout: rx.MoeLayout, secrets: list[int]) -> Iterator[rx.Sample]:
    """Plays a group of episodes for each secret, all at the same time."""
    with ThreadPoolExecutor(args.concurrency) as pool:
        groups = [pool.map(partial(play, args, layout), [secret] * args.group_size) for secret in secrets]
        for group, episodes in enumerate(map(list, groups)):
            # The advantage belongs to the episode, however many samples it has.
            rewards = [reward for _, reward in episodes]
            mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1.0
            for episode, (samples, reward) in enumerate(episodes):
                values = {"group": group, "episode": episode, "reward": reward, "advantage": (reward - mean) / spread}
                yield from (sample.with_extra(**values) for sample in samples)


def micro_batches(samples: Iterable[rx.Sample], tokens: int) -> Iterator[list[rx.Sample]]:
    """Lists of at most `tokens` tokens. A longer sample goes alone."""
    chosen: list[rx.Sample] = []
    for sample in samples:
        if chosen and sum(map(len, chosen)) + len(sample) > tokens:
            yield chosen
            chosen = []
        chosen.append(sample)
    if chosen:
        yield chosen


def backward(model: Any, replay: RouterReplay, samples: list[rx.Sample], total_tokens: int) -> float:
    """Adds one packed micro-batch's gradients. Returns its part of the mean gap to the server's logprobs."""
    batch = rx.pack(samples, layout=replay.layout)
    with replay.force(batch):
        logits = model(**model_inputs(batch, device=model.device)).logits[0]

    tensor, (trained,) = partial(torch.as_tensor, device=model.device), batch.generated.nonzero()
    # A token is predicted by the logits of the position before it.
    targets = tensor(batch.token_ids[trained]).long()
    logprobs = -torch.nn.functional.cross_entropy(logits[trained - 1].float(), targets, reduction="none")
    # Where the server sent no logprob, it is NaN. Such a token is trained as if it were on-policy.
    sampled = tensor(batch.logprobs[trained])
    log_ratio = logprobs - torch.where(sampled.isnan(), logprobs.detach(), sampled)

    advantages = tensor([samples[index].extra["advantage"] for index in batch.sample[trained]])
    ratio = log_ratio.exp()
    objective = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    (-objective.sum() / total_tokens).backward()
    return log_ratio.abs().sum().item() / total_tokens


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's base URL, without /v1")
    parser.add_argument("model", help="the model's name or folder, as the server knows it")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--groups", type=int, default=2, help="tasks in each step")
    parser.add_argument("--group-size", type=int, default=8, help="episodes of each task")
    parser.add_argument("--turns", type=int, default=4, help="the most turns of an episode")
    parser.add_argument("--max-tokens", type=int, default=256, help="the most tokens of a turn")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--micro-batch-tokens", type=int, default=2048)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--output", type=Path, default=Path("rollouts"), help="the folder for each step's samples")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, weight_decay=0)
    replay, tasks = RouterReplay(model), random.Random(0)

    for step in range(args.steps):
        # The file is the hand-over: rollouts and training could just as well be two programs.
        path = args.output / f"step-{step}.parquet"
        rx.save(path, rollouts(args, replay.layout, [tasks.randint(1, HIGHEST) for _ in range(args.groups)]))
        samples = list(rx.load(path))

        tokens = sum(int(sample.generated.sum()) for sample in samples)
        gap = sum(backward(model, replay, part, tokens) for part in micro_batches(samples, args.micro_batch_tokens))
        gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()

        rewards = {(sample.extra["group"], sample.extra["episode"]): sample.extra["reward"] for sample in samples}
        figures = {"reward": statistics.fmean(rewards.values()), "logprob_gap": gap, "gradient_norm": gradient_norm}
        shown = (f"{name} {value:.3g}" for name, value in (figures | replay.metrics()).items())
        print(f"step {step}: {len(samples)} samples, {tokens} trained tokens", *shown, sep=", ")


if __name__ == "__main__":
    main()
