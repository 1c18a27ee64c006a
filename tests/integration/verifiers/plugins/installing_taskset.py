"""The same taskset, from a module that installs the drop-in as it is imported."""

from chat_taskset import ChatHarness, ChatTaskset

import routed_experts.verifiers

routed_experts.verifiers.install()

__all__ = ["ChatHarness", "ChatTaskset"]
