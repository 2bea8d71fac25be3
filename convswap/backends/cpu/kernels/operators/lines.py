"""The frame for kernels that reduce: norms, softmax, sums and maxima.

A line is the values that are reduced together. Where they lie side by side, a vector holds part of
one line. Otherwise each lane has a line of its own. A kernel is written once for both.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.values import Flag, Index, Pointer, Vector
from convswap.backends.cpu.kernels.access import Access

_CHAINS = 4  # of sums, which hide each other's latency

Term = Callable[[Vector], Vector]


@dataclass(frozen=True)
class Line:
    b: Builder
    length: int
    side_by_side: bool
    # Both take a position in the line, and a mask where a vector reaches past its end.
    load: Callable[[Index, Flag | None], Vector]
    store: Callable[[Index, Vector, Flag | None], None]

    @property
    def _step(self) -> int:
        return self.b.lanes if self.side_by_side else 1

    def fold(
        self, combine: Callable[[Vector, Vector], Vector], neutral: float, term: Term = lambda x: x
    ) -> Vector:
        """In every lane that the line has."""
        b, step, turn = self.b, self._step, _CHAINS * self._step
        unrolled = self.length - self.length % turn
        # Summing in blocks keeps the rounding error small on long lines.
        block = turn * max(math.isqrt(self.length // turn), 16)
        total = b.variable(b.splat(neutral))
        for start in b.range(0, unrolled, block):
            parts = [b.variable(b.splat(neutral)) for _ in range(_CHAINS)]
            for at in b.range(start, b.min(start + block, unrolled), turn):
                for i, part in enumerate(parts):
                    part.value = combine(part.value, term(self.load(at + i * step, None)))
            total.value = functools.reduce(combine, [each.value for each in (*parts, total)])
        result = total.value
        for last in range(unrolled, self.length, step):
            mask = b.mask(0, self.length - last) if self.side_by_side else None
            value = term(self.load(last, mask))
            if mask is not None:
                value = b.select(mask, value, b.splat(neutral))
            result = combine(result, value)
        return result.across_lanes(combine) if self.side_by_side else result

    def sum(self, term: Term = lambda x: x) -> Vector:
        return self.fold(Vector.__add__, 0.0, term)

    def mean(self, term: Term = lambda x: x) -> Vector:
        return self.sum(term) / float(self.length)

    def moments(self, eps: float) -> tuple[Vector, Vector]:
        """The mean, and one over the deviation. In two passes, which a large mean cannot upset."""
        mean = self.mean()
        return mean, 1.0 / (self.mean(lambda x: (x - mean) * (x - mean)) + eps).sqrt()

    def write(self, compute: Callable[..., Vector], tables: Sequence[Pointer] = ()) -> None:
        """compute(value, its entry in each table) for the whole line. Tables are `per_channel`."""
        read = Pointer.load if self.side_by_side else Pointer.broadcast
        for at, count in self.b.pieces(self.length, self._step):
            mask = self.b.mask(0, count) if count < self._step else None
            value = compute(self.load(at, mask), *(read(each + at) for each in tables))
            self.store(at, value, mask)


def lines(b: KernelBuilder, first: int, last: int) -> Iterator[Line]:
    """This thread's lines along a map's axes `first` to `last`, of which 1 is the channels."""
    source, result = b.input_types[0], b.output_type
    length, kept = (math.prod(type_.shape[first - 1 : last]) for type_ in (source, result))
    outer, inner = math.prod(source.shape[: first - 1]), math.prod(source.shape[last:])
    if source.channels_last:
        yield from _pixels(b)
    elif inner == 1:
        for image, number in b.share_images(outer):
            yield run(b.input(0, image) + number * length, b.output(image) + number * kept, length)
    else:
        for image, number, vector in b.share_images(outer, ceil_div(inner, b.lanes)):
            x = vector * b.lanes
            start_in = b.input(0, image) + (number * (length * inner) + x)
            start_out = b.output(image) + (number * (kept * inner) + x)
            yield run(start_in, start_out, length, inner, b.tail_mask(inner, x))


def run(
    source: Pointer, result: Pointer, length: int, step: int = 1, exist: Flag | None = None
) -> Line:
    """Floats that lie side by side. With a longer `step`, a line in each lane that `exist`s."""

    def load(at: Index, mask: Flag | None) -> Vector:
        return (source + at * step).load(mask if step == 1 else exist)

    def store(at: Index, value: Vector, mask: Flag | None) -> None:
        (result + at * step).store(value, mask if step == 1 else exist)

    return Line(source.builder, length, step == 1, load, store)


def _pixels(b: KernelBuilder) -> Iterator[Line]:
    """Each pixel's channels."""
    source, result = b.input_types[0], b.output_type
    reader, writer = Access(b, source), Access(b, result)
    for image, pixel in b.share_images(source.pixels):
        pixel_in = b.input(0, image) + pixel * source.pitch
        pixel_out = b.output(image) + pixel * result.pitch
        yield Line(
            b,
            source.shape[0],
            side_by_side=True,
            load=lambda at, _: reader.load(pixel_in, at),  # noqa: B023
            store=lambda at, value, _: writer.store(pixel_out, at, value),  # noqa: B023
        )
