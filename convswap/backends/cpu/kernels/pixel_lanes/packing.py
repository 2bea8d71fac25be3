"""Packs weights into the streams that the strip kernel reads front to back."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.kernels.generated import Floats, pad_axis
from convswap.backends.cpu.kernels.pixel_lanes import (
    OFFSET_UNIT,
    OFFSETS_PER_LOAD,
    PREFETCH_ROWS,
    Grouping,
    StripLayout,
)
from convswap.support.errors import InputError


class Streams(NamedTuple):
    """A run is one (group, block of input channels, row set), and runs follow in that order."""

    counts: NDArray[np.uint16]  # columns, for each run and pattern
    offsets: NDArray[np.uint16]  # each column's input in the panel; one for each row if sorted
    values: Floats  # each column's weights
    starts: NDArray[np.int64]  # where each run begins in `offsets` and `values`
    rows: NDArray[np.int32]  # if sorted, the output channels of each run
    bias: Floats
    zeros: Floats  # read in place of input rows that are padding


def pack(layout: StripLayout, weight: Floats, bias: Floats) -> Streams:
    spec, chunk_rows = layout.spec, layout.rows * layout.chunk_sets
    grouped = weight.reshape(spec.groups, layout.group_outputs, spec.weight_shape[1], -1)
    grouped = pad_axis(pad_axis(grouped, 1, chunk_rows), 2, layout.block_channels)
    blocked = grouped.reshape(spec.groups, layout.chunks, chunk_rows, layout.blocks, -1)
    chunks = blocked.transpose(0, 3, 1, 2, 4).reshape(-1, chunk_rows, blocked.shape[-1])
    arrange = _sort_rows if layout.grouping.sorts else _group_columns
    counts, columns, values, rows = arrange(layout, chunks)

    offsets_per_column = layout.rows if layout.grouping.sorts else 1
    values_per_column = [pattern.bit_count() for pattern in layout.patterns]
    lengths = np.stack([counts.sum(1) * offsets_per_column, counts @ values_per_column], 1)
    return Streams(
        counts=_narrow(counts),
        offsets=np.pad(_narrow(_column_offsets(layout)).take(columns), (0, OFFSETS_PER_LOAD - 1)),
        values=values,
        starts=(lengths.cumsum(0) - lengths).astype(np.int64),
        rows=rows.astype(np.int32),
        bias=pad_axis(bias.reshape(spec.groups, -1), 1, chunk_rows),
        zeros=np.zeros(spec.in_size[1], np.float32),
    )


def _group_columns(layout: StripLayout, runs: Floats) -> tuple[NDArray, ...]:
    """Orders each run's columns by the pattern of rows in which they are nonzero."""
    _, rows, width = runs.shape
    nonzero, by_column = runs != 0, torch.from_numpy(runs).mT.reshape(-1, rows).numpy()
    if layout.grouping is Grouping.DENSE:
        live = nonzero.any(1)
        values = by_column if live.all() else by_column.compress(live.ravel(), 0)
        columns = np.broadcast_to(np.arange(width), live.shape)[live]
        return np.count_nonzero(live, 1)[:, None], columns, values.ravel(), np.zeros(0)
    pattern = nonzero[:, 0].astype(np.uint8)
    for row in range(1, rows):
        pattern |= nonzero[:, row].view(np.uint8) << row
    # In (run, pattern, column) order, which is the order of the streams.
    members = np.stack([pattern == kind + 1 for kind in range(len(layout.patterns))], 1)
    counts = np.count_nonzero(members, 2)
    columns = np.flatnonzero(members) % width
    run = np.repeat(np.arange(len(runs)), counts.sum(1))
    values = by_column.take(run * width + columns, 0).ravel()
    return counts, columns, values.compress(values != 0), np.zeros(0)


def _sort_rows(layout: StripLayout, chunks: Floats) -> tuple[NDArray, ...]:
    """Sorts each chunk's rows by length and interleaves those of a run, padded to the longest.

    Loops whose lengths barely change are easy for the processor to predict.
    """
    _, chunk_rows, width = chunks.shape
    lengths = np.count_nonzero(chunks, 2)
    order = np.argsort(lengths, 1, kind="stable")
    runs = chunks[np.arange(len(chunks))[:, None], order].reshape(-1, layout.rows, width)
    longest = np.take_along_axis(lengths, order, 1).reshape(-1, layout.rows).max(1)
    nonzero = runs != 0
    if layout.grouping is Grouping.MATCHED:
        matched, steps = _match(nonzero, longest)
        counts = np.stack([matched, longest - matched], 1)
    else:
        counts, steps = longest[:, None], _ranks(nonzero)
    entries = np.flatnonzero(nonzero)
    line, column = np.divmod(entries, width)
    first_steps = (longest.cumsum() - longest).repeat(layout.rows)
    slots = (first_steps[line] + steps.ravel()[entries]) * layout.rows + line % layout.rows
    columns = np.full(longest.sum() * layout.rows, width)
    values = np.zeros(len(columns), np.float32)
    columns[slots], values[slots] = column, runs.ravel()[entries]
    rows = order + (np.arange(len(chunks)) % layout.chunks * chunk_rows)[:, None]
    # The kernel looks ahead to prefetch, so the table goes on past the last run.
    return counts, columns, values, np.append(rows, [0] * 2 * PREFETCH_ROWS)


def _match(nonzero: NDArray[np.bool_], longest: NDArray) -> tuple[NDArray, NDArray]:
    """For `[run, 3 rows, column]`: how many steps of each run are matched, and each weight's step.

    In matched step `3 t + i`, row `i` has a column to itself, and the other two share one. Columns
    that all three rows use go to whichever pairs are short of their own.
    """
    others = nonzero[:, [1, 0, 0]] & nonzero[:, [2, 2, 1]]  # for each row, where the rest meet
    pairs, triples = others & ~nonzero, others[:, :1] & nonzero[:, :1]
    own, spare = np.count_nonzero(pairs, 2), np.count_nonzero(triples, 2)
    supply = (np.sort(own, 1).cumsum(1) + spare) // np.arange(1, 4)
    turns = np.minimum(supply.min(1), longest // 3).astype(np.int16)[:, None, None]
    lacking = np.maximum(turns - own[:, :, None], 0).astype(np.int16)
    ends, numbered = lacking.cumsum(1, dtype=np.int16), _ranks(triples)
    borrowed = triples & (ends - lacking <= numbered) & (numbered < ends)
    shared = pairs & (_ranks(pairs) < turns) | borrowed
    row = np.arange(3, dtype=np.int16)[:, None]
    in_pair = shared.any(1, keepdims=True) & ~shared
    rank = _ranks(nonzero & ~in_pair)
    alone = np.where(rank < turns, 3 * rank + row, rank + 2 * turns)
    together = ((3 * _ranks(shared) + row) * shared).sum(1, keepdims=True, dtype=np.int16)
    return 3 * turns.ravel(), np.where(in_pair, together, alone)


def _ranks(chosen: NDArray[np.bool_]) -> NDArray[np.int16]:
    """Each chosen column's number among those of its row. A panel has fewer than 2**15."""
    return chosen.cumsum(-1, dtype=np.int16) - 1


def _column_offsets(layout: StripLayout) -> NDArray[np.int64]:
    """Each column's, and then that of the zeros after the panel, which padding entries read."""
    channel = np.arange(layout.block_channels)[:, None, None] * layout.channel_vectors
    kernel_column = np.arange(layout.spec.kernel[1]) * len(layout.panel_rows)
    vector = channel + np.array(layout.first_slots)[:, None] + kernel_column
    vector = np.append(vector, layout.block_channels * layout.channel_vectors)
    return vector * (layout.target.vector_bytes // OFFSET_UNIT)


def _narrow(numbers: NDArray) -> NDArray[np.uint16]:
    if numbers.max() >= 2**16:
        raise InputError("the kernel is too large for 16-bit offsets")
    return numbers.astype(np.uint16)
