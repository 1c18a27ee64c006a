"""Router replay in TRL's `GRPOTrainer` and `RLOOTrainer`. Needs torch and TRL."""

from ._install import install

__all__ = ["install"]
