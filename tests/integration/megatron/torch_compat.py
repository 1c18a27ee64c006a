"""Import this before megatron-core, which is older than the pinned torch."""

import torch

# Megatron reads this removed name on import, and then replaces it with torch.compile.
torch.jit.script = None
