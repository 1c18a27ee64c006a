"""Router replay in TRL's `GRPOTrainer` and `RLOOTrainer`. Needs torch and TRL."""

from ._install import install, with_replay

__all__ = ["install", "with_replay"]
