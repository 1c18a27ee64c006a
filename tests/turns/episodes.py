"""Turns and trajectories for tests."""

import numpy as np

from routed_experts import RoutedExperts, Sample, Trajectory
from wire import rows


def reply(prompt, completion, logprob=-1.0, start=0, has_routing=True, **extra):
    tokens = [*prompt, *completion]
    routing = RoutedExperts.from_numpy(rows(len(tokens) - 1)[start:], start=start) if has_routing else None
    generated = np.arange(len(tokens)) >= len(prompt)
    logprobs = None if logprob is None else np.where(generated, logprob, 0)
    return Sample(tokens, routing, generated=generated, logprobs=logprobs, extra=extra)


def holding(*turns, **settings):
    trajectory = Trajectory(**settings)
    for sample in turns:
        trajectory.add(sample)
    return trajectory
