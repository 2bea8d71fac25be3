"""Packs weights into the streams that the strip kernel reads front to back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convswap.convs.generated import Floats, pad_axis
from convswap.convs.strips.layout import OFFSET_UNIT, StripLayout
from convswap.errors import InputError


class Streams(NamedTuple):
    """A run is one (group, block of input channels, row set), and runs follow in that order.

    Within a run, columns are sorted by the pattern of rows in which they are nonzero.
    """

    counts: NDArray[np.uint16]  # columns, for each run and pattern
    offsets: NDArray[np.uint16]  # each column's input in the panel
    values: Floats  # each column's nonzeros
    starts: NDArray[np.int64]  # where each run begins in `offsets` and `values`
    bias: Floats
    zeros: Floats  # read in place of input rows that are padding


def pack(layout: StripLayout, weight: Floats, bias: Floats) -> Streams:
    spec, rows = layout.spec, layout.rows
    grouped = weight.reshape(spec.groups, layout.group_outputs, spec.weight_shape[1], -1)
    grouped = pad_axis(pad_axis(grouped, 1, rows), 2, layout.block_channels)
    blocked = grouped.reshape(spec.groups, layout.row_sets, rows, layout.blocks, -1)
    width = blocked.shape[-1]
    runs = blocked.transpose(0, 3, 1, 2, 4).reshape(-1, rows, width)

    nonzero = runs != 0
    if layout.dense:
        pattern = nonzero.any(1).view(np.uint8)
    else:
        pattern = nonzero[:, 0].astype(np.uint8)
        for row in range(1, rows):
            pattern |= nonzero[:, row].view(np.uint8) << row
    kinds = range(1, len(layout.patterns) + 1)
    # In (run, pattern, column) order, which is the order of the streams.
    members = np.stack([pattern == kind for kind in kinds], 1)
    counts = np.count_nonzero(members, 2)
    column = np.flatnonzero(members) % width
    run = np.repeat(np.arange(len(runs)), counts.sum(1))
    values = runs.transpose(0, 2, 1).reshape(-1, rows).take(run * width + column, 0).ravel()

    lengths = np.stack([counts.sum(1), counts @ [p.bit_count() for p in layout.patterns]], 1)
    return Streams(
        counts=_narrow(counts),
        offsets=_narrow(_column_offsets(layout)).take(column),
        values=values if layout.dense or rows == 1 else values.compress(values != 0),
        starts=(lengths.cumsum(0) - lengths).astype(np.int64),
        bias=pad_axis(bias.reshape(spec.groups, -1), 1, rows),
        zeros=np.zeros(spec.in_size[1], np.float32),
    )


def _column_offsets(layout: StripLayout) -> NDArray[np.int64]:
    panel_rows, kernel_rows = layout.panel_rows
    channel = np.arange(layout.block_channels)[:, None, None] * layout.channel_vectors
    kernel_column = np.arange(layout.spec.kernel[1]) * len(panel_rows)
    vector = channel + np.array(kernel_rows)[:, None] + kernel_column
    return vector.ravel() * (layout.target.vector_bytes // OFFSET_UNIT)


def _narrow(numbers: NDArray) -> NDArray[np.uint16]:
    if numbers.max() >= 2**16:
        raise InputError("the kernel is too large for 16-bit offsets")
    return numbers.astype(np.uint16)
