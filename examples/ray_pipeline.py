"""Rollout actors decode replies, and a trainer actor packs them. Needs `pip install ray`.

python examples/ray_pipeline.py tests/data/replies/vllm_granite_{chat,generate}.json
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

# Ray reads these on import. They stop its usage reports and its search for an outside address.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

from routed_experts import Batch, MoeLayout, RoutedExperts, from_response, pack

GRANITE = MoeLayout(layers=24, top_k=8, num_experts=32)


@ray.remote
class Rollout:
    def decode(self, body: bytes) -> RoutedExperts | None:
        return from_response(body, layout=GRANITE, required=True)


@ray.remote
class Trainer:
    def pack(self, *samples: RoutedExperts) -> Batch:
        # Large samples arrive as views of Ray's object store, and are copied once: into the batch.
        return pack(samples, [len(sample) for sample in samples], layout=GRANITE, pad_to_multiple=64)


@contextmanager
def local_ray() -> Iterator[None]:
    """A Ray on loopback that contacts nothing else. On a cluster, call `ray.init(address=...)` instead."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks cloud metadata addresses where it runs, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with patch.dict(os.environ, HOME=home):
            ray.init(
                address="local",
                num_cpus=3,
                num_gpus=0,
                resources={"TPU": 0},
                include_dashboard=False,
                object_store_memory=512 << 20,
            )
        try:
            yield
        finally:
            ray.shutdown()


def build_batch(bodies: list[bytes]) -> Batch:
    rollouts, trainer = [Rollout.remote() for _ in range(2)], Trainer.remote()
    samples = [rollouts[index % 2].decode.remote(body) for index, body in enumerate(bodies)]
    return ray.get(trainer.pack.remote(*samples))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with local_ray():
        batch = build_batch([Path(name).read_bytes() for name in sys.argv[1:]])
        print(f"ids {batch.ids.shape} {batch.ids.dtype}, offsets {batch.offsets}, {batch.mask.sum()} real rows")
