"""Rollout actors turn replies into samples, and each trainer rank cuts its own shard of them. Needs `pip install ray`.

python examples/ray_pipeline.py tests/data/replies/vllm_granite_{chat,completions}.json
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

from routed_experts import MoeLayout, Sample, Shard, Sharding, read, shard

GRANITE = MoeLayout(layers=24, top_k=8, num_experts=32)
CONTEXT_RANKS = 2
PIPELINE_STAGES = [range(0, 12), range(12, 24)]


@ray.remote
class Rollout:
    def read(self, body: bytes) -> Sample:
        return read(body, layout=GRANITE).sample(required=True)


@ray.remote
class TrainerRank:
    def __init__(self, context_rank: int, layers: range) -> None:
        self.sharding = Sharding(cp=(context_rank, CONTEXT_RANKS), align=2 * CONTEXT_RANKS)
        self.layers = layers

    def cut(self, *samples: Sample) -> Shard:
        # Large samples arrive as views of Ray's object store. Only this rank's rows and layers are copied out of it.
        # A real trainer would now call `verify(input_ids)` on the shard, and hand `ids[i]` to its routers.
        return shard(samples, layout=GRANITE, sharding=self.sharding, layers=self.layers)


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


def build_shards(bodies: list[bytes]) -> list[Shard]:
    rollouts = [Rollout.remote() for _ in range(2)]
    ranks = [TrainerRank.remote(rank, layers) for layers in PIPELINE_STAGES for rank in range(CONTEXT_RANKS)]
    # These are references: the samples go from the rollouts to the ranks without passing through this process.
    samples = [rollouts[index % 2].read.remote(body) for index, body in enumerate(bodies)]
    return ray.get([rank.cut.remote(*samples) for rank in ranks])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with local_ray():
        for part in build_shards([Path(name).read_bytes() for name in sys.argv[1:]]):
            place = f"context rank {part.sharding.cp[0]}, layers {part.layers[0]} to {part.layers[-1]}"
            print(f"{place}: ids {part.ids.shape}, {part.mask.sum()} real rows")
