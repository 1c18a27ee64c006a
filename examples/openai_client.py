"""Ask a vLLM or SGLang server one question with the `openai` SDK, and save its tokens with their routing.

    vllm serve Qwen/Qwen3-30B-A3B --enable-return-routed-experts
    python examples/openai_client.py http://127.0.0.1:8000/v1 Qwen/Qwen3-30B-A3B "Why is the sky blue?"

SGLang sends no shape, so it also needs `--config`. The `Sample` goes to a Parquet file, which needs
`pip install routed-experts[parquet]`, and the bare array of routing to a .npy file.
A server's API key goes in OPENAI_API_KEY.
"""

import argparse
import os
import sys

import numpy as np
import openai

import routed_experts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's base URL, ending in /v1")
    parser.add_argument("model")
    parser.add_argument("question")
    parser.add_argument("--config", help="the model's config.json")
    parser.add_argument("--sample", default="sample.parquet", help="where to save the tokens with their routing")
    parser.add_argument("--output", default="routing.npy", help="where to save the routing alone")
    args = parser.parse_args()
    layout = routed_experts.MoeLayout.from_config(args.config) if args.config else None

    with (
        openai.OpenAI(base_url=args.url, api_key=os.environ.get("OPENAI_API_KEY") or "none") as client,
        # Taking the body's bytes as they arrive spares the SDK from parsing megabytes of base64.
        client.chat.completions.with_streaming_response.create(
            model=args.model,
            messages=[{"role": "user", "content": args.question}],
            logprobs=True,
            extra_body={"return_token_ids": True, "return_routed_experts": True},
        ) as response,
    ):
        reply = routed_experts.read(response.iter_bytes(), layout=layout)
    routing = reply.routing(required=True)

    print(reply.json()["choices"][0]["message"]["content"])
    print(routing)
    np.save(args.output, np.asarray(routing))
    try:
        routed_experts.save(args.sample, [reply.sample()])
    except (routed_experts.AlignmentError, ImportError) as error:  # the server sent no token ids, or pyarrow is absent
        print(f"Saved {args.output}, but not {args.sample}: {error}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (routed_experts.RoutingError, openai.APIError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
