"""The layout of the kernels with pixels in the lanes: strips of output, and panels of input."""

import enum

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


class StripLayout:
    """A strip is a stack of up to `most_vectors` vectors of output pixels.

    In a pointwise layer the map is flat and the vectors follow each other. Otherwise a vector is
    part of one output row, or several whole rows of a narrow map, and the strip runs downwards.
    The panel holds a strip's input, one aligned copy for each column of the kernel. The kernel's
    rows are then only offsets into it.
    """

    def __init__(
        self,
        spec: ConvSpec,
        target: Target,
        most_vectors: int,
        rows: int = 1,  # output channels that accumulate together
        grouping: Grouping = Grouping.DENSE,
        panel_bytes: int = 0,
        chunk_sets: int = 1,  # sets of rows that are sorted together, and so belong to one thread
    ) -> None:
        self.spec, self.target = spec, target
        self.rows, self.grouping, self.chunk_sets = rows, grouping, chunk_sets

        # A vector has `columns` pixels from each of `map_rows` output rows.
        height, width = spec.out_size
        self.columns = min(width, target.lanes)
        self.map_rows = min(target.lanes // self.columns, height)
        # Stacks of vectors lie side by side, and each is cut into strips.
        if spec.pointwise:
            self.stacks, stack_vectors = 1, ceil_div(height * width, target.lanes)
        else:
            self.stacks = ceil_div(width, self.columns)
            stack_vectors = ceil_div(height, self.map_rows)
        self.stack_strips = ceil_div(stack_vectors, most_vectors)
        self.strips = self.stacks * self.stack_strips
        # Long strips have `vectors`. The others have one fewer, so that none is a short stub.
        self.vectors = ceil_div(stack_vectors, self.stack_strips)
        self.long_strips = stack_vectors - self.stack_strips * (self.vectors - 1)

        # The input row of each panel vector, and where each kernel row starts in that list.
        step = spec.stride[0] * self.map_rows
        tops = [r * spec.dilation[0] for r in range(spec.kernel[0])]
        needed = {top + v * step for top in tops for v in range(self.vectors)}
        self.panel_rows = sorted(needed, key=lambda row: (row % step, row))
        self.first_slots = [self.panel_rows.index(top) for top in tops]
        self.channel_vectors = spec.kernel[1] * len(self.panel_rows)  # for one input channel
        self.channel_bytes = self.channel_vectors * target.vector_bytes
        # Each block of input channels fills the panel once.
        fitting = max(min(panel_bytes, MAX_PANEL_BYTES) // self.channel_bytes, 1)
        self.blocks = ceil_div(spec.weight_shape[1], fitting)
        self.block_channels = ceil_div(spec.weight_shape[1], self.blocks)

        # A group's output channels form sets of `rows`, padded to whole chunks.
        self.group_outputs = spec.out_channels // spec.groups
        self.chunks = ceil_div(self.group_outputs, rows * chunk_sets)
        self.row_sets = self.chunks * chunk_sets
        # Bit masks of the rows that a stored column has weights for, in the kernel's order.
        every_row = 2**rows - 1
        if grouping is Grouping.PATTERNS:
            self.patterns = list(range(1, every_row + 1))
        else:
            self.patterns = [every_row] * (1 + (grouping is Grouping.MATCHED))
