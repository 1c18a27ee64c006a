"""Tells which forward pass a layer belongs to, when gradient checkpointing runs it again during backward.

By then its block has ended, other passes have run, and on a GPU backward is on another thread. But the autograd graph
still belongs to the pass. So each pass tags the nodes of its graph, and a recompute reads the tag of the node that is
running. No kind of checkpointing has to be known or wrapped, and the pass lives as long as any part of its graph.

Every private call of torch's autograd is in this file.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_PRIVATE_CALLS = ("_current_autograd_node", "_current_graph_task_id", "_autograd._top_saved_tensors_default_hooks")


def absent_calls() -> Iterator[str]:
    for name in _PRIVATE_CALLS:
        found: object = torch._C
        for step in name.split("."):
            found = getattr(found, step, None)
        if found is None:
            yield f"torch._C.{name}"


def _running_node() -> Any:
    """Typed as `Any` because torch's stubs take a node's `metadata` for a method."""
    return torch._C._current_autograd_node()


def is_in_backward() -> bool:
    return _running_node() is not None


def is_checkpointed() -> bool:
    """In a pass that began with gradients on. A reentrant checkpoint turns them off; the other kind sets hooks."""
    return not torch.is_grad_enabled() or _has_saved_tensor_hooks()


def _has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def tag(output: Any, key: object, value: object, before_backward: Callable[[Any], None]) -> None:
    """Tags the nodes that computed `output`, as far back as those that an earlier pass has tagged."""
    nodes: list[Any] = [tensor.grad_fn for tensor in _tensors(output) if tensor.grad_fn is not None]
    for node in nodes:
        node.register_prehook(before_backward)
    while nodes:
        node = nodes.pop()
        # A node without inputs is a parameter's, which every pass shares.
        if node is not None and (inputs := node.next_functions) and key not in (tags := node.metadata):
            tags[key] = value
            for earlier, _ in inputs:
                nodes.append(earlier)


def running_tag(key: object) -> Any:
    """The tag of the node that backward is running, or None if that cannot be told."""
    running = _running_node()
    if key in running.metadata or not _has_saved_tensor_hooks():
        return running.metadata.get(key)
    # A loss that a hook computed inside a checkpoint does not lead to the output, but it branches off tagged nodes.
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


def is_second_call(key: object) -> bool:
    """Whether this has already been asked for the node that backward is running, in this run of backward."""
    tags, entry = _running_node().metadata, (key, torch._C._current_graph_task_id())
    is_second, tags[entry] = entry in tags, True
    return is_second


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (Mapping, tuple, list)):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)
