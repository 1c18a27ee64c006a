"""The whole loop of router replay: replies in, samples, training steps, and replay's metrics.

    python examples/replay.py                       # Granite 3.1 MoE (2.7 GB), on replies that vLLM gave for it
    python examples/replay.py MODEL REPLY.json ...  # your model, on replies that hold routing and token ids

Needs torch and transformers.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import routed_experts as rx
from routed_experts.torch import RouterReplay, model_inputs

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECORDED = Path(__file__).parents[1] / "tests" / "data" / "replies"
GRANITE_REPLIES = [RECORDED / "vllm_granite_chat.json", RECORDED / "vllm_granite_completions_n2.json"]


def read_samples(paths: list[Path], layout: rx.MoeLayout) -> list[rx.Sample]:
    replies = [rx.read(path.read_bytes(), layout=layout) for path in paths]
    return [sample for reply in replies for sample in reply.samples()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("replies", nargs="*", type=Path, default=GRANITE_REPLIES)
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    # Training only the routers keeps this quick on a CPU, and shows that they still learn.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".router." in name or ".gate." in name)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-4)
    replay = RouterReplay(model)

    samples = read_samples(arguments.replies, replay.layout)
    batch = rx.stack(samples, layout=replay.layout)
    inputs = model_inputs(batch, device=model.device)
    labels = inputs["input_ids"].masked_fill(torch.as_tensor(~batch.generated, device=model.device), -100)

    # As the model learns, its routers drift from the server's. Replay keeps each token on the server's experts.
    for step in range(3):
        with replay.force(samples):
            loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # Each router is compared after the layers before it were forced. In a free pass, more of them would differ.
        metrics = (f"{name.removeprefix('routing/')} {value:.3f}" for name, value in replay.metrics().items())
        print(f"step {step}: loss {loss.item():.4f}", *metrics, sep=", ")


if __name__ == "__main__":
    main()
