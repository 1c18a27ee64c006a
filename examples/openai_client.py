"""Ask a vLLM or SGLang server one question with the `openai` SDK, and save the routing of every token.

    vllm serve Qwen/Qwen3-30B-A3B --enable-return-routed-experts
    python examples/openai_client.py http://127.0.0.1:8000/v1 Qwen/Qwen3-30B-A3B "Why is the sky blue?"

SGLang sends no shape, so it also needs `--config`. A server's API key goes in OPENAI_API_KEY.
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
    parser.add_argument("--output", default="routing.npy")
    args = parser.parse_args()
    layout = routed_experts.MoeLayout.from_config(args.config) if args.config else None

    with openai.OpenAI(base_url=args.url, api_key=os.environ.get("OPENAI_API_KEY") or "none") as client:
        # The raw body spares the SDK from parsing megabytes of base64.
        reply = client.chat.completions.with_raw_response.create(
            model=args.model,
            messages=[{"role": "user", "content": args.question}],
            extra_body={"return_token_ids": True, "return_routed_experts": True},
        )
    routing = routed_experts.from_response(reply.content, layout=layout, required=True)

    print(routed_experts.loads(reply.content)["choices"][0]["message"]["content"])
    print(routing)
    np.save(args.output, np.asarray(routing))


if __name__ == "__main__":
    try:
        main()
    except (routed_experts.RoutingError, openai.APIError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
