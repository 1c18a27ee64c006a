"""Stream one completion of token ids from a vLLM or SGLang server with httpx, and save the `Sample`.

    vllm serve Qwen/Qwen3-30B-A3B --enable-return-routed-experts --enable-scale-out
    python examples/httpx_client.py vllm http://127.0.0.1:8000 785 12884 374

SGLang sends no shape, so it also needs `--config`. Saving needs `pip install routed-experts[parquet]`.
"""

import argparse
import sys
from typing import Any

import httpx

import routed_experts as rx


def request_for(server: str, prompt: list[int], max_tokens: int) -> tuple[str, dict[str, Any]]:
    if server == "vllm":
        sampling = {"max_tokens": max_tokens, "logprobs": 0}
        return "/inference/v1/generate", {"token_ids": prompt, "sampling_params": sampling}
    wanted = {"return_logprob": True, "return_routed_experts": True}
    return "/generate", {"input_ids": prompt, "sampling_params": {"max_new_tokens": max_tokens}, **wanted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", choices=["vllm", "sglang"])
    parser.add_argument("url", help="the server's base URL")
    parser.add_argument("prompt", type=int, nargs="+", help="the prompt's token ids")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--config", help="the model's config.json")
    parser.add_argument("--output", default="sample.parquet")
    args = parser.parse_args()
    layout = rx.MoeLayout.from_config(args.config) if args.config else None

    path, body = request_for(args.server, args.prompt, args.max_tokens)
    with httpx.stream("POST", args.url + path, json={**body, "stream": True}, timeout=600) as response:
        reply = rx.read(response.iter_bytes(), layout=layout)
    # These routes do not repeat the prompt's ids, so we supply the ones that we sent.
    sample = reply.sample(prompt_token_ids=args.prompt, required=True)

    print(sample)
    rx.save(args.output, [sample])


if __name__ == "__main__":
    try:
        main()
    except (rx.RoutingError, httpx.HTTPError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
