"""Sequences that share rows: the turns of an episode, and the samples of a group."""
