"""The frame for kernels whose channels do not mix beyond one vector: depthwise and pooling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from convswap.convs.generated import conv_builder
from convswap.convs.windows.segments import Segment, Segments, balanced
from convswap.jit.kernel import Kernel, KernelBuilder
from convswap.jit.memory import ceil_div, round_up
from convswap.jit.target import Target
from convswap.jit.values import Index, Int, Pointer, Vector
from convswap.spec import ConvSpec

_WIDEST_SEGMENT = 64


@dataclass(frozen=True)
class SlidingLayout:
    segments: Segments
    target: Target
    run: int  # neighbouring output pixels that are computed together

    @classmethod
    def fitting(
        cls, spec: ConvSpec, target: Target, most_run: int, window_bytes: int
    ) -> SlidingLayout:
        height, width = spec.out_size
        columns = balanced(width, _WIDEST_SEGMENT)
        run = balanced(columns, most_run)
        columns = round_up(columns, run)
        row_bytes = Segments.direct(spec, (1, columns)).window[1] * target.vector_bytes
        rows = (window_bytes // row_bytes - spec.span[0]) // spec.stride[0] + 1
        # Neighbouring windows overlap, and shorter ones would mostly be overlap.
        rows = max(rows, 2 * (spec.span[0] - 1) // spec.stride[0])
        return cls(Segments.direct(spec, (balanced(height, rows), columns)), target, run)


@dataclass(frozen=True)
class Run:
    """One run of output pixels, for one vector of channels."""

    corner: Pointer  # its first pixel's top left input, in the window
    vector: Index
    y: Int
    x: Index


def generate(
    layout: SlidingLayout,
    compute: Callable[[KernelBuilder, SlidingLayout, Run], list[Vector]],
    fill: float = 0.0,
) -> Kernel:
    segments, spec = layout.segments, layout.segments.spec
    b = conv_builder(spec, layout.target)
    inputs = b.scratch(segments.input_floats(b.lanes))
    outputs = b.scratch(segments.output_floats(b.lanes))
    vectors = ceil_div(spec.out_channels, b.lanes)
    for item in b.share(b.batch * (segments.per_image * vectors)):
        number, vector = item.split(vectors)
        segment = Segment(b, segments, number)
        segment.read(inputs, vector * b.lanes, fill)
        for row in b.range(segment.rows):
            for column in b.range(0, segments.size[1], layout.run):
                corner = row * (spec.stride[0] * segments.window[1]) + column * spec.stride[1]
                run = Run(
                    inputs + corner * b.lanes, vector, segment.top + row, segment.left + column
                )
                for i, result in enumerate(compute(b, layout, run)):
                    (outputs + (row * segments.size[1] + column + i) * b.lanes).store(result)
        segment.write(outputs, vector * b.lanes, None)
    return b.finish(overwrites=1 if spec.residual else None)
