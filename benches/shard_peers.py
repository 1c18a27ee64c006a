"""One rank's routing with numpy, for a packed zigzag. Nothing here checks an id, or gives a mask or token ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from routed_experts import Sharding

Ids = NDArray[Any]
# A sample, its first position, the position after its last, and the first row of the shard.
Run = tuple[int, int, int, int]
# Rows for each step of `copy_in_two_steps`, so that its scratch array stays in the cache.
_STEP = 256


def runs_of(lengths: list[int], sharding: Sharding) -> list[Run]:
    """For lengths that need no padding."""
    (cp_rank, cp_size), (sp_rank, sp_size) = sharding.cp, sharding.sp
    rows = sum(lengths) // cp_size // sp_size
    runs, row = [], -sp_rank * rows
    for sample, length in enumerate(lengths):
        size = length // (2 * cp_size)
        for chunk in (cp_rank, 2 * cp_size - 1 - cp_rank):
            first, end = max(0, -row), min(size, rows - row)
            if first < end:
                runs.append((sample, chunk * size + first, chunk * size + end, row + first))
            row += size
    return runs


def copy_directly(samples: list[Ids], runs: list[Run], layers: slice, out: Ids) -> Ids:
    """The plain way: one assignment that transposes and widens."""
    for sample, first, end, row in runs:
        rows = samples[sample][first:end, layers]
        out[:, row : row + len(rows)] = rows.swapaxes(0, 1)
        out[:, row + len(rows) : row + end - first] = np.arange(out.shape[2])
    return out


def copy_in_two_steps(samples: list[Ids], runs: list[Run], layers: slice, out: Ids) -> Ids:
    """The fastest way found: transpose each layer's ids as one item, and then widen long stretches."""
    cell = np.dtype((np.void, out.shape[2] * samples[0].itemsize))
    scratch = np.empty((len(out), _STEP, out.shape[2]), samples[0].dtype)
    scratch_cells = scratch.view(cell)[..., 0]
    for sample, first, end, row in runs:
        cells = samples[sample].view(cell)[first:end, layers, 0].T
        for done in range(0, cells.shape[1], _STEP):
            count = min(_STEP, cells.shape[1] - done)
            scratch_cells[:, :count] = cells[:, done : done + count]
            out[:, row + done : row + done + count] = scratch[:, :count]
        out[:, row + cells.shape[1] : row + end - first] = np.arange(out.shape[2])
    return out


def slice_packed(packed: Ids, offsets: Ids, runs: list[Run], layers: slice, out: Ids) -> Ids:
    """The rank's part of a whole packed batch, moving each layer's ids as one item."""
    cell = np.dtype((np.void, out.shape[2] * out.itemsize))
    cells, out_cells = packed.view(cell)[:, layers, 0], out.view(cell)[..., 0]
    for sample, first, end, row in runs:
        for done in range(0, end - first, _STEP):
            count, start = min(_STEP, end - first - done), offsets[sample] + first + done
            out_cells[:, row + done : row + done + count] = cells[start : start + count].T
    return out
