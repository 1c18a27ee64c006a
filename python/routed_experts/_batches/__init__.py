"""Lays samples out as a trainer does: `pack`, `stack` and `shard`."""
