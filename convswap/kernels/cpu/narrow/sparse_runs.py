"""Gathering the sparse kernel's steps into runs whose 16-bit sums are safe for any input.

Without a dot-product instruction, a step's first two weights go to one 16-bit sum and its last two
to another. A step brings its own positions and offset, so both the steps and the weights within
each may come in any order. Runs have a few fixed lengths, so that each can be unrolled.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convswap.ir.quantization import SUM_BOUND

_LENGTHS = (8, 6, 4, 2, 1)  # longer runs are no faster
_LEAST_SHARE = 0.6  # of the steps still left, that a length must take to be worth its own loop
_PAIRINGS = np.array(
    [[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2], [1, 2, 0, 3], [1, 3, 0, 2], [2, 3, 0, 1]]
)


@dataclass(frozen=True)
class PickingSteps:
    """In order of their chunks."""

    chunks: NDArray[np.int64]  # [step]
    offsets: NDArray[np.int64]  # [step]
    weights: NDArray[np.int8]  # [step][row][4]
    positions: NDArray[np.int8]  # likewise

    def __getitem__(self, order: NDArray[np.int64]) -> PickingSteps:
        return PickingSteps(
            self.chunks[order], self.offsets[order], self.weights[order], self.positions[order]
        )


def in_safe_runs(steps: PickingSteps) -> tuple[PickingSteps, NDArray[np.int64]]:
    """The steps, with each chunk's longest runs first, and the length of each step's run."""
    steps = _with_safe_pairs(steps)
    lengths = np.zeros_like(steps.chunks)
    for length in _LENGTHS:
        left = np.flatnonzero(lengths == 0)
        runs = left[_in_whole_runs(steps.chunks[left], length)].reshape(-1, length)
        if length > 1 and runs.size < _LEAST_SHARE * len(left):
            continue
        runs = _made_safe(steps, runs)
        if runs.size >= _LEAST_SHARE * len(left):
            lengths[runs] = length
    order = np.lexsort((-lengths, steps.chunks))
    return steps[order], lengths[order]


def _with_safe_pairs(steps: PickingSteps) -> PickingSteps:
    """A step that could saturate however it is paired becomes two, since half of a pair cannot."""
    copies = np.full_like(steps.chunks, 2)
    copies[_made_safe(steps, np.arange(len(copies))[:, None])] = 1
    split = steps[np.arange(len(copies)).repeat(copies)]
    second = (copies.cumsum() - 1)[copies == 2]
    split.weights[second - 1] //= 2
    split.weights[second] -= split.weights[second - 1]
    return split


def _in_whole_runs(chunks: NDArray[np.int64], length: int) -> NDArray[np.bool_]:
    first, end = np.searchsorted(chunks, chunks), np.searchsorted(chunks, chunks, "right")
    return np.arange(len(chunks)) < end - (end - first) % length


def _made_safe(steps: PickingSteps, runs: NDArray[np.int64]) -> NDArray[np.int64]:
    """Those runs that are safe, once the rows that were not have had their weights paired anew."""
    loads = _loads(steps.weights[runs]).sum(1, dtype=np.int16)  # [run][row][sign][sum]
    hopeful = (loads[..., 0] + loads[..., 1] <= 2 * SUM_BOUND).all((1, 2))
    runs, loads = runs[hopeful], loads[hopeful]
    run, row = np.nonzero(loads.max((2, 3)) > SUM_BOUND)
    pairings, fits = _even_pairings(steps.weights[runs[run], row[:, None]])
    mended = runs[run[fits]], row[fits, None]
    for part in (steps.weights, steps.positions):
        part[mended] = np.take_along_axis(part[mended], pairings[fits], 2)
    return np.delete(runs, run[~fits], 0)


def _even_pairings(weights: NDArray[np.int8]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For `[row][step][4]`, greedily: the order of each step's weights, and whether a row fits."""
    options = _loads(weights[:, :, _PAIRINGS]).astype(np.int32)  # [row][step][pairing][sign][sum]
    rows, chosen = np.arange(len(weights)), np.empty(weights.shape[:2], np.int64)
    so_far = np.zeros((len(weights), 2, 2), np.int32)
    for step in range(weights.shape[1]):
        totals = so_far[:, None] + options[:, step]
        chosen[:, step] = np.square(totals).sum((2, 3)).argmin(1)
        so_far = totals[rows, chosen[:, step]]
    return _PAIRINGS[chosen], so_far.max((1, 2)) <= SUM_BOUND


def _loads(weights: NDArray[np.int8]) -> NDArray[np.int16]:
    """`[...][sign][sum]`: the magnitude that each four weights add to the two 16-bit sums."""
    wide = weights.astype(np.int16)
    by_sign = np.stack([wide.clip(min=0), -wide.clip(max=0)], -2)
    return by_sign[..., 0::2] + by_sign[..., 1::2]
