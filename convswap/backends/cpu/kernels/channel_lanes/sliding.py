"""The frame for kernels whose channels do not mix beyond one vector: depthwise and pooling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from convswap.backends.cpu.codegen.kernel import Kernel, KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer, Vector
from convswap.backends.cpu.kernels.channel_lanes.sections import Segment, Segments, balanced
from convswap.backends.cpu.kernels.generated import conv_builder
from convswap.ir.spec import ConvSpec

_WIDEST_SEGMENT = 128


@dataclass(frozen=True)
class SlidingLayout:
    segments: Segments
    target: Target
    run: int  # neighbouring output pixels that are computed together

    @classmethod
    def fitting(cls, spec: ConvSpec, target: Target, most_run: int, rows: int) -> SlidingLayout:
        columns = balanced(spec.out_size[1], _WIDEST_SEGMENT)
        run = balanced(columns, most_run)
        size = (balanced(spec.out_size[0], rows), round_up(columns, run))
        return cls(Segments.direct(spec, size), target, run)


def segment_rows(spec: ConvSpec, target: Target) -> int:
    """Tall segments read long runs of each plane, but must fit in cache and share out evenly."""
    one_row = SlidingLayout.fitting(spec, target, 1, 1).segments
    window_rows = target.l2_bytes // 4 // (one_row.window[1] * target.vector_bytes)
    tallest = max((window_rows - spec.span[0]) // spec.stride[0] + 1, 1)
    height, threads = spec.out_size[0], target.threads
    columns = max(spec.batch, 1) * one_row.across * ceil_div(spec.out_channels, target.lanes)

    def busiest_thread(rows: int) -> int:
        """In rows, counting a segment's overlap with the next and its start as more rows."""
        turns = ceil_div(columns * ceil_div(height, rows), threads)
        return turns * (balanced(height, rows) + spec.span[0] // 2 + 2)

    return balanced(height, min(range(min(tallest, height), 0, -1), key=busiest_thread))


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
