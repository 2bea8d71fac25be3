"""The layout of the kernels with pixels in the lanes: strips of output, and panels of input."""

import enum
import math
from dataclasses import dataclass
from functools import cached_property

from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.target import Target
from convswap.ir.spec import ConvSpec

# Offsets into the panel are 16-bit multiples of this many bytes: x86 scales an index by up to 8.
OFFSET_UNIT = 8
MAX_PANEL_BYTES = OFFSET_UNIT * (2**16 - 1)
OFFSETS_PER_LOAD = 4
# How many rows ahead of the sums their output and residual are prefetched.
PREFETCH_ROWS = 4


class Grouping(enum.StrEnum):
    """How the rows that accumulate together go through their columns."""

    DENSE = "dense"  # every row has a weight in every stored column
    PATTERNS = "patterns"  # columns are grouped by the rows that use them, which share the loads
    SORTED = "sorted"  # rows of about the same length each follow their own columns, in step
    # Three sorted rows, of which two share a column in most steps. Unlike a pattern of one row,
    # every step keeps all the sums busy, and there are two loops to mispredict instead of seven.
    MATCHED = "matched"

    @property
    def sorts(self) -> bool:
        return self in (Grouping.SORTED, Grouping.MATCHED)


@dataclass(frozen=True)
class StripLayout:
    """A strip is a stack of up to `most_vectors` vectors of output pixels.

    In a pointwise layer the map is flat and the vectors follow each other. Otherwise a vector is
    part of one output row, or several whole rows of a narrow map, and the strip runs downwards.
    The panel holds a strip's input, one aligned copy for each column of the kernel. The kernel's
    rows are then only offsets into it.
    """

    spec: ConvSpec
    target: Target
    most_vectors: int
    rows: int  # output channels that accumulate together
    grouping: Grouping
    panel_bytes: int
    chunk_sets: int = 1  # sets of rows that are sorted together, and so belong to one thread

    @property
    def columns(self) -> int:
        """Pixels of one output row in a vector."""
        return min(self.spec.out_size[1], self.target.lanes)

    @property
    def map_rows(self) -> int:
        """Output rows in a vector."""
        return min(self.target.lanes // self.columns, self.spec.out_size[0])

    @property
    def stacks(self) -> int:
        """Stacks of vectors side by side."""
        return 1 if self.spec.pointwise else ceil_div(self.spec.out_size[1], self.columns)

    @property
    def stack_vectors(self) -> int:
        if self.spec.pointwise:
            return ceil_div(math.prod(self.spec.out_size), self.target.lanes)
        return ceil_div(self.spec.out_size[0], self.map_rows)

    @property
    def stack_strips(self) -> int:
        return ceil_div(self.stack_vectors, self.most_vectors)

    @property
    def vectors(self) -> int:
        """Vectors in a long strip. The others have one fewer, so that none is a short stub."""
        return ceil_div(self.stack_vectors, self.stack_strips)

    @property
    def long_strips(self) -> int:
        return self.stack_vectors - self.stack_strips * (self.vectors - 1)

    @cached_property
    def panel_rows(self) -> tuple[list[int], list[int]]:
        """The input row of each panel vector, and where each kernel row starts in that list."""
        step = self.spec.stride[0] * self.map_rows
        tops = [r * self.spec.dilation[0] for r in range(self.spec.kernel[0])]
        needed = {top + v * step for top in tops for v in range(self.vectors)}
        ordered = sorted(needed, key=lambda row: (row % step, row))
        return ordered, [ordered.index(top) for top in tops]

    @property
    def channel_vectors(self) -> int:
        """Panel vectors for one input channel."""
        return self.spec.kernel[1] * len(self.panel_rows[0])

    @property
    def channel_bytes(self) -> int:
        return self.channel_vectors * self.target.vector_bytes

    @property
    def blocks(self) -> int:
        """Blocks of input channels, each of which fills the panel once."""
        fitting = max(min(self.panel_bytes, MAX_PANEL_BYTES) // self.channel_bytes, 1)
        return ceil_div(self.spec.weight_shape[1], fitting)

    @property
    def block_channels(self) -> int:
        return ceil_div(self.spec.weight_shape[1], self.blocks)

    @property
    def group_outputs(self) -> int:
        return self.spec.out_channels // self.spec.groups

    @property
    def chunks(self) -> int:
        return ceil_div(self.group_outputs, self.rows * self.chunk_sets)

    @property
    def row_sets(self) -> int:
        """Sets of `rows` output channels in one group, padded to whole chunks."""
        return self.chunks * self.chunk_sets

    @property
    def patterns(self) -> list[int]:
        """Bit masks of the rows that a stored column has weights for, in the kernel's order."""
        every_row = 2**self.rows - 1
        if self.grouping is Grouping.PATTERNS:
            return list(range(1, every_row + 1))
        return [every_row] * (1 + (self.grouping is Grouping.MATCHED))
