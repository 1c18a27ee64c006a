"""Ask a vLLM or SGLang server a file of questions, many at a time, and save a `Sample` for every choice.

    vllm serve Qwen/Qwen3-30B-A3B --enable-return-routed-experts
    python examples/aiohttp_client.py http://127.0.0.1:8000 Qwen/Qwen3-30B-A3B questions.txt -n 4

The file has one question in each line. SGLang sends no shape, so it also needs `--config`.
Saving needs `pip install routed-experts[parquet]`.
"""

import argparse
import asyncio
import sys
from pathlib import Path

import aiohttp

import routed_experts as rx


async def ask(
    session: aiohttp.ClientSession, args: argparse.Namespace, layout: rx.MoeLayout | None, question: str
) -> list[rx.Sample] | None:
    body = {
        "model": args.model,
        "messages": [{"role": "user", "content": question}],
        "n": args.n,
        "logprobs": True,
        "return_token_ids": True,
        "return_routed_experts": True,  # for SGLang
        "return_meta_info": True,  # for SGLang, which otherwise sends only the first choice's routing
    }
    try:
        async with session.post(f"{args.url}/v1/chat/completions", json=body) as response:
            reply = await rx.aread(response.content.iter_any(), layout=layout, size_hint=response.content_length)
        return reply.samples(required=True)
    except (rx.RoutingError, aiohttp.ClientError) as error:  # one failed question should not lose the others
        print(f"{question!r}: {type(error).__name__}: {error}", file=sys.stderr)
        return None


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's base URL, without /v1")
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("-n", type=int, default=1, help="choices for each question")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--config", help="the model's config.json")
    parser.add_argument("--output", default="samples.parquet")
    args = parser.parse_args()
    layout = rx.MoeLayout.from_config(args.config) if args.config else None
    questions = [line for line in args.questions.read_text(encoding="utf-8").splitlines() if line.strip()]

    connector = aiohttp.TCPConnector(limit=args.concurrency)
    # aiohttp's default of five minutes would count the wait for a free connection too.
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as session:
        answers = await asyncio.gather(*(ask(session, args, layout, question) for question in questions))

    samples = [sample for answer in answers for sample in answer or ()]
    if samples:
        rx.save(args.output, samples)
        print(f"Saved {len(samples)} samples of {sum(map(len, samples))} tokens to {args.output}")
    return int(None in answers)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
