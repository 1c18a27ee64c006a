"""Router replay in verl's FSDP engine. Importing this module turns it on, so two of verl's settings are enough:

actor_rollout_ref.model.external_lib=routed_experts.verl
actor_rollout_ref.rollout.enable_rollout_routing_replay=True
"""

from ._install import install

__all__ = ["install"]

install()
