"""The frame for kernels whose channels do not mix beyond one vector: depthwise and pooling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from convswap.backends.cpu.codegen.kernel import Kernel, KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer, Vector
from convswap.backends.cpu.kernels.channel_lanes.sections import Section, Sections, balanced
from convswap.backends.cpu.kernels.generated import conv_builder
from convswap.ir.spec import ConvSpec

_WIDEST_SEGMENT = 128


@dataclass(frozen=True)
class SlidingLayout:
    sections: Sections
    target: Target
    run: int  # neighbouring output pixels that are computed together

    @classmethod
    def fitting(cls, spec: ConvSpec, target: Target, most_run: int, rows: int) -> SlidingLayout:
        columns = balanced(spec.out_size[1], _WIDEST_SEGMENT)
        run = balanced(columns, most_run)
        size = (balanced(spec.out_size[0], rows), round_up(columns, run))
        return cls(Sections.direct(spec, size), target, run)


def section_rows(spec: ConvSpec, target: Target) -> int:
    """Tall sections read long runs of each plane, but must fit in cache and share out evenly."""
    one_row = SlidingLayout.fitting(spec, target, 1, 1).sections
    window_rows = target.l2_bytes // 4 // (one_row.window[1] * target.vector_bytes)
    tallest = max((window_rows - spec.span[0]) // spec.stride[0] + 1, 1)
    height, threads = spec.out_size[0], target.threads
    columns = max(spec.batch, 1) * one_row.across * ceil_div(spec.out_channels, target.lanes)

    def busiest_thread(rows: int) -> int:
        """In rows, counting a section's overlap with the next and its start as more rows."""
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
    sections, spec = layout.sections, layout.sections.spec
    b = conv_builder(spec, layout.target)
    inputs = b.scratch(sections.input_floats(b.lanes))
    outputs = b.scratch(sections.output_floats(b.lanes))
    vectors = ceil_div(spec.out_channels, b.lanes)
    for item in b.share(b.batch * (sections.per_image * vectors)):
        number, vector = item.split(vectors)
        section = Section(b, sections, number)
        section.read(inputs, vector * b.lanes, fill)
        for row in b.range(section.rows):
            for column in b.range(0, sections.size[1], layout.run):
                corner = row * (spec.stride[0] * sections.window[1]) + column * spec.stride[1]
                run = Run(
                    inputs + corner * b.lanes, vector, section.top + row, section.left + column
                )
                for i, result in enumerate(compute(b, layout, run)):
                    (outputs + (row * sections.size[1] + column + i) * b.lanes).store(result)
        section.write(outputs, vector * b.lanes, None)
    return b.finish(overwrites=1 if spec.residual else None)
