"""Packs weights into the streams that the strip kernel reads front to back."""

from __future__ import annotations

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
    arrange = _sort_rows if layout.grouping is Grouping.SORTED else _group_columns
    counts, columns, values, rows = arrange(layout, chunks)

    offsets_per_column = layout.rows if layout.grouping is Grouping.SORTED else 1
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
    nonzero = chunks != 0
    lengths = np.count_nonzero(nonzero, 2)
    order = np.argsort(lengths, 1, kind="stable")
    counts = np.take_along_axis(lengths, order, 1).reshape(-1, layout.rows).max(1)
    run_starts = (counts.cumsum() - counts) * layout.rows
    sorted_starts = (run_starts[:, None] + np.arange(layout.rows)).reshape(order.shape)
    row_starts = np.take_along_axis(sorted_starts, np.argsort(order, 1), 1).ravel()

    entries, lengths = np.flatnonzero(nonzero), lengths.ravel()
    slots = np.repeat(row_starts - (lengths.cumsum() - lengths) * layout.rows, lengths)
    slots += np.arange(len(entries)) * layout.rows
    columns = np.full(counts.sum() * layout.rows, width)
    values = np.zeros(len(columns), np.float32)
    columns[slots], values[slots] = entries % width, chunks.ravel().take(entries)
    rows = order + (np.arange(len(chunks)) % layout.chunks * chunk_rows)[:, None]
    # The kernel looks ahead to prefetch, so the table goes on past the last run.
    return counts[:, None], columns, values, np.append(rows, [0] * 2 * PREFETCH_ROWS)


def _column_offsets(layout: StripLayout) -> NDArray[np.int64]:
    """Each column's, and then that of the zeros after the panel, which padding entries read."""
    panel_rows, kernel_rows = layout.panel_rows
    channel = np.arange(layout.block_channels)[:, None, None] * layout.channel_vectors
    kernel_column = np.arange(layout.spec.kernel[1]) * len(panel_rows)
    vector = channel + np.array(kernel_rows)[:, None] + kernel_column
    vector = np.append(vector, layout.block_channels * layout.channel_vectors)
    return vector * (layout.target.vector_bytes // OFFSET_UNIT)


def _narrow(numbers: NDArray) -> NDArray[np.uint16]:
    if numbers.max() >= 2**16:
        raise InputError("the kernel is too large for 16-bit offsets")
    return numbers.astype(np.uint16)
