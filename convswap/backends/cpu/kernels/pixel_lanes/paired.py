"""Paired products: Winograd's inner product (1968), which gives half of the work to the adders.

    x1 w1 + x2 w2 = (x1 + w2) (x2 + w1) - x1 x2 - w1 w2

The last two terms are corrections, summed once for each pixel and once for each filter. A step is
one plain product and one pair, which keeps two multipliers and two adders equally busy.

Sums such as x1 + w2 lose the smaller operand's digits, so both are brought to one scale by powers
of two. Each channel's weights are scaled to a largest of about 1 and its inputs the other way, so
that an input measures what it adds to some output. Then each filter and each pixel is scaled to
about 1. A pixel or a filter of zeros gets an undoing factor of 0, and so gives exactly the bias.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.builder import Variable
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Flag, Index, Int, Integers, Pointer, Vector
from convswap.backends.cpu.kernels.generated import Floats, pad_axis, store_result
from convswap.backends.cpu.kernels.pixel_lanes import StripLayout
from convswap.backends.cpu.kernels.pixel_lanes.kernel import (
    WEIGHT_PREFETCH_FLOATS,
    Outputs,
    Sums,
    prefetch_results,
)
from convswap.backends.cpu.kernels.pixel_lanes.panel import Strip
from convswap.support.errors import InputError

_EXPONENT_BITS, _ONE_EXPONENT = 0x7F800000, 1 << 23


def step_length(target: Target) -> int:
    """The channels in a step, whose last two are a pair. With 16 registers, two plain ones pay."""
    return 3 if target.registers > 16 else 4


def channel_scales(weight: Floats) -> Floats:
    """For (outputs, inputs, ...): what each input is multiplied by, and its weights divided by."""
    largest = np.abs(weight).reshape(*weight.shape[:2], -1).max((0, 2))
    if not np.isfinite(largest).all():
        raise InputError("paired products need finite weights")
    return _power_of_two(largest)


def divided(weights: Floats, scales: Floats) -> Floats:
    return np.divide(weights, np.where(scales > 0, scales, 1), dtype=np.float32)


def scaled_filters(weights: Floats, firsts: Sequence[int]) -> Floats:
    """[..., channel, filter], followed by two more channels: minus the correction, and the scale.

    `firsts` are the channels at which pairs begin.
    """
    filters = torch.from_numpy(weights)
    mean_square = torch.linalg.vector_norm(filters, dim=-2, keepdim=True) / weights.shape[-2] ** 0.5
    scales = _power_of_two(mean_square.numpy())
    result = filters.new_empty((*weights.shape[:-2], weights.shape[-2] + 2, weights.shape[-1]))
    divisors = torch.from_numpy(scales).clamp(min=2.0**-126)
    scaled = torch.div(filters, divisors, out=result[..., :-2, :])
    places = torch.tensor(firsts, dtype=torch.int64, device="cpu")
    pairs = scaled.index_select(-2, places) * scaled.index_select(-2, places + 1)
    result[..., -2, :] = -pairs.sum(-2)
    result[..., -1:, :] = torch.from_numpy(scales)
    return result.numpy()


def _power_of_two(values: Floats) -> Floats:
    """The largest that is no larger, or 0."""
    return (values.view(np.int32) & _EXPONENT_BITS).view(np.float32)


def exponent(value: Vector) -> Integers:
    """Its bits, which are in the order of magnitudes, with infinity and NaN last."""
    return value.bits() & _EXPONENT_BITS


def pixel_scales(largest_exponent: Integers) -> tuple[Vector, Vector]:
    """The factor that puts a pixel's largest value between 4 and 8, and the one that undoes it."""
    b, normal = largest_exponent.builder, largest_exponent.intrinsic("umax", 3 * _ONE_EXPONENT)
    undo = (normal - 2 * _ONE_EXPONENT).as_floats()
    scale = (normal.filled(256 * _ONE_EXPONENT) - normal).as_floats()
    return scale, b.select(largest_exponent.nonzero(), undo, b.splat(0.0))


def add_terms(
    sums: Sequence[Sequence[Variable[Vector]]],
    broadcast: Callable[[int, int], Vector],
    load: Callable[[int, int], Vector],
    length: int,
) -> None:
    """sums[row][v] += broadcast(row, term) * load(term, v), for a whole step or one plain term.

    Pairs leave their corrections in the sums.
    """
    vectors = range(len(sums[0]))
    for term in range(max(length - 2, 1)):
        held = [load(term, v) for v in vectors]
        for row, totals in enumerate(sums):
            factor = broadcast(row, term)
            for total, value in zip(totals, held, strict=True):
                _add_product(total, factor, value)
    if length == 1:
        return
    pairs = [(load(length - 2, v), load(length - 1, v)) for v in vectors]
    for row, totals in enumerate(sums):
        first, second = broadcast(row, length - 2), broadcast(row, length - 1)
        for total, (one, other) in zip(totals, pairs, strict=True):
            _add_product(total, one + second, other + first)


def _add_product(total: Variable[Vector], one: Vector, other: Vector) -> None:
    """In place and in order. LLVM would overwrite a spent factor, and then move the sum back."""
    b = one.builder
    if b.target.has_spare_adders and b.target.x86_intrinsic("", "", ""):
        assembly = 'asm sideeffect "vfmadd231ps $2, $1, $0", "=v,v,v,0"'
        instruction = f"call {one.type} {assembly}({one}, {other}, {total.value})"
        total.value = b.emit(Vector, one.type, instruction)
    else:
        total.value = b.multiply_add(one, other, total.value)


# The strip kernel for 1x1 layers with paired products.
#
# Each block of input channels is scaled by itself, pixel by pixel, as it is copied into the panel.
# A set of rows' weights is stored as [channel][row], and ends with its corrections and its scales.


def pack(layout: StripLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
    step, channels = step_length(layout.target), layout.block_channels
    scales = channel_scales(weight)
    padded = pad_axis(pad_axis(divided(weight[:, :, 0, 0], scales), 0, layout.rows), 1, channels)
    blocks = padded.reshape(-1, layout.rows, layout.blocks, channels).transpose(2, 0, 3, 1)
    return (
        scaled_filters(blocks, range(step - 2, channels - 1, step)),
        pad_axis(scales, 0, channels),
        pad_axis(bias, 0, layout.rows),
        np.zeros(layout.spec.in_size[1], np.float32),
    )


def generate(b: KernelBuilder, layout: StripLayout) -> None:
    spec = layout.spec
    all_weights, all_scales, bias, zeros = map(b.constant, range(4))
    rows, channels, step = layout.rows, layout.block_channels, step_length(layout.target)
    in_steps, pixels = channels - channels % step, math.prod(spec.out_size)
    strips, pitch = layout.strips, layout.vectors * b.lanes
    panel, corrections, undoing = b.scratch(channels * pitch), b.scratch(pitch), b.scratch(pitch)
    waiting = b.scratch(layout.row_sets * rows * pitch * (layout.blocks > 1))

    def stage(strip: Strip, planes: Pointer, block: Index) -> None:
        count = b.min(channels, spec.in_channels - block * channels)
        largest = [b.variable(b.zeros()) for _ in range(layout.vectors)]
        for channel, values in strip.read_pixels(planes, count, zeros):
            scale = (all_scales + (block * channels + channel)).broadcast()
            for v, value in enumerate(values):
                (panel + (channel * pitch + v * b.lanes)).store(balanced := value * scale)
                largest[v].value = largest[v].value.intrinsic("umax", exponent(balanced))
        for at in b.range(count * pitch, channels * pitch, b.lanes):
            (panel + at).store(b.splat(0.0))
        factors = [pixel_scales(each.value) for each in largest]
        sums = [b.variable(b.splat(0.0)) for _ in factors]
        for first, length in steps():
            for v, (scale, _) in enumerate(factors):
                places = [panel + ((first + term) * pitch + v * b.lanes) for term in range(length)]
                values = [place.load() * scale for place in places]
                for place, value in zip(places, values, strict=True):
                    place.store(value)
                if length > 1:
                    sums[v].value += values[-2] * values[-1]
        for v, (_, undo) in enumerate(factors):
            (corrections + v * b.lanes).store(sums[v].value)
            (undoing + v * b.lanes).store(undo)

    def steps() -> Iterator[tuple[Index, int]]:
        """Each one's first channel and its length. The channels left over are plain terms."""
        yield from ((first, step) for first in b.range(0, in_steps, step))
        yield from ((first, 1) for first in b.range(in_steps, channels))

    def multiply(weights: Pointer, vectors: int) -> Sums:
        of_pixels = [(corrections + v * b.lanes).load() for v in range(vectors)]
        of_filters = [(weights + (channels * rows + row)).broadcast() for row in range(rows)]
        sums = [[b.variable(own - each) for each in of_pixels] for own in of_filters]
        for first, length in steps():
            own, inputs = weights + first * rows, panel + first * pitch
            (own + WEIGHT_PREFETCH_FLOATS).prefetch()
            add_terms(
                sums,
                lambda row, term: (own + (term * rows + row)).broadcast(),  # noqa: B023
                lambda term, v: (inputs + (term * pitch + v * b.lanes)).load(),  # noqa: B023
                length,
            )
        return sums

    def unscale(sums: Sums, weights: Pointer, first_row: Int, in_first: Flag | bool) -> None:
        """To true sums, which include the bias and the earlier blocks."""
        for first in b.either(in_first):
            for i, totals in enumerate(sums):
                scale = (weights + ((channels + 1) * rows + i)).broadcast()
                for v, total in enumerate(totals):
                    row = first_row + i
                    earlier = (bias + row).broadcast() if first else slot(row, v).load()
                    total.value = total.value * (undoing + v * b.lanes).load() * scale + earlier

    def slot(row: Int, vector: int) -> Pointer:
        return waiting + (row * pitch + vector * b.lanes)

    def store(sums: Sums, image: Index, first_row: Int, outputs: Outputs, last: bool) -> None:
        for i, totals in enumerate(sums):
            row, always = first_row + i, not last or spec.out_channels % rows == 0
            with b.when(always or row < spec.out_channels):
                for v, (total, (start, mask)) in enumerate(zip(totals, outputs, strict=True)):
                    if last:
                        store_result(b, spec, image, row * pixels + start, total.value, mask)
                    else:
                        slot(row, v).store(total.value)

    for item, first_set, end_set in b.share_rows(
        b.batch * strips,
        layout.row_sets,
        row_bytes=2 * spec.in_channels * layout.channel_bytes,
        column_bytes=4 * rows * spec.in_channels,
    ):
        image, number = item.split(strips)
        strip = Strip(b, layout, number)
        for block in b.range(layout.blocks):
            planes = b.input(0, image) + block * (channels * math.prod(spec.in_size))
            stage(strip, planes, block)
            in_first = layout.blocks == 1 or block.equals(0)
            in_last = layout.blocks == 1 or block.equals(layout.blocks - 1)
            for vectors in strip.lengths():
                outputs = [strip.output(v, vectors) for v in range(vectors)]
                for row_set in b.range(first_set, end_set):
                    first_row, run = row_set * rows, block * layout.row_sets + row_set
                    with b.when(in_last):
                        ahead = [(first_row + (rows + i)) * pixels for i in range(rows)]
                        prefetch_results(b, spec, image, ahead, outputs)
                    strip.prefetch_next(planes, block, row_set - first_set, end_set - first_set)
                    weights = all_weights + run * ((channels + 2) * rows)
                    sums = multiply(weights, vectors)
                    unscale(sums, weights, first_row, in_first)
                    for last in b.either(in_last):
                        store(sums, image, first_row, outputs, last)
