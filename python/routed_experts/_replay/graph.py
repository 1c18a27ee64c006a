"""Tells which forward pass a layer belongs to, when gradient checkpointing runs it again during backward.

By then its block has ended, other passes have run, and a GPU's backward is on another thread. What still belongs to
the pass is its autograd graph. So the pass is written on every node of that graph, and read from the node that is
running. No kind of checkpointing has to be known or wrapped, and the pass lives as long as any part of its graph.

Every private call of torch's autograd is in this file.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_PRIVATE_CALLS = ("_current_autograd_node", "_autograd._top_saved_tensors_default_hooks")


def absent_calls() -> Iterator[str]:
    for name in _PRIVATE_CALLS:
        found = torch._C
        for step in name.split("."):
            found = getattr(found, step, None)
        if found is None:
            yield f"torch._C.{name}"


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def is_checkpointed() -> bool:
    """Within a pass that has gradients. A reentrant checkpoint turns them off, and the other kind sets hooks."""
    return not torch.is_grad_enabled() or _has_saved_tensor_hooks()


def _has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def mark(output: Any, key: object, value: object, before_backward: Callable[[Any], None]) -> None:
    """Writes `value` on each node that `output` was computed by, back to the nodes of earlier passes."""
    nodes = [tensor.grad_fn for tensor in _tensors(output) if tensor.grad_fn is not None]
    for node in nodes:
        node.register_prehook(before_backward)
    while nodes:
        node = nodes.pop()
        # A node without inputs is a parameter's, which every pass shares.
        if node is not None and (inputs := node.next_functions) and key not in (marks := node.metadata):
            marks[key] = value
            for earlier, _ in inputs:
                nodes.append(earlier)


def running_mark(key: object) -> Any:
    """The value on the node that backward is running, or None if that cannot be told."""
    running = torch._C._current_autograd_node()
    if key in running.metadata or not _has_saved_tensor_hooks():
        return running.metadata.get(key)
    # A loss that a hook computed inside a checkpoint does not lead to the output, but it branches off marked nodes.
    nodes, visited, found = [running], {running}, set()
    while nodes:
        for earlier, _ in nodes.pop().next_functions:
            if earlier is not None and earlier not in visited:
                visited.add(earlier)
                if key in earlier.metadata:
                    found.add(earlier.metadata[key])
                else:
                    nodes.append(earlier)
    return found.pop() if len(found) == 1 else None


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (Mapping, tuple, list)):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)
