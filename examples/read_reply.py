"""Reads a saved reply, and shows its tokens, logprobs and routing. Usage: read_reply.py REPLY.json"""

import sys
from pathlib import Path

import numpy as np

import routed_experts as rx


def main(path: Path) -> None:
    sample = rx.read(path.read_bytes()).sample(required=True)
    assert sample.generated is not None
    print(f"{path}: {len(sample)} tokens, {sample.generated.sum()} of them generated, routing {sample.routing_shape}")
    print("position   token    logprob  experts of the first layer")
    routing = np.asarray(sample.routing)
    for position in np.flatnonzero(sample.generated):
        logprob = "none" if sample.logprobs is None else f"{sample.logprobs[position]:.6f}"
        experts = "none: the last token is never an input" if position == len(sample) - 1 else routing[position, 0]
        print(f"{position:8} {sample.token_ids[position]:7} {logprob:>10}  {experts}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
