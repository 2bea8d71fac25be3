"""Kernels for norms and softmax."""

# A line calls each function that it is given at once, so none outlives its turn of a loop.
# ruff: noqa: B023

import math
from collections.abc import Iterator, Sequence

import torch

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.values import Index, Pointer, Vector
from convswap.backends.cpu.kernels.access import Access, per_channel
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.backends.cpu.kernels.operators.lines import lines, run
from convswap.ir.ops.norms import Gains, GroupNorm, LayerNorm, Softmax

_VECTORS = 4  # that are summed together
_LEAST_BLOCK = 64


def _gain_tables(b: KernelBuilder, gains: Gains, count: int) -> list[Pointer]:
    return [
        b.carry(per_channel(torch.full((count,), neutral, device="cpu") if gain is None else gain))
        for gain, neutral in zip(gains(), (1.0, 0.0), strict=True)
    ]


def _group_norm_by_pixel(op: GroupNorm, b: KernelBuilder, gains: Sequence[Pointer]) -> None:
    """Threads share out pixels, as sharing out channels would have them write the same lines.

    A kernel cannot wait, so each thread measures the whole of every image that it has part of.
    """
    (source,), result, (weights, biases) = b.input_types, b.output_type, gains
    reader, writer = Access(b, source), Access(b, result)
    channels = result.shape[0]
    groups = op.groups or channels
    means, variances, scales = (b.scratch(result.padded_channels) for _ in range(3))
    for image, first, end in _pixels_by_image(b):
        _measure_channels(b, reader, b.input(0, image), means, variances)
        for start in b.range(0, channels if groups < channels else 0, channels // groups):
            _pool_channels(means + start, variances + start, channels // groups)
        for c in b.range(0, channels, b.lanes):
            (scales + c).store((weights + c).load() / ((variances + c).load() + op.eps).sqrt())
        for pixel in b.range(first, end):
            pixel_in = b.input(0, image) + pixel * source.pitch
            for c in b.range(0, channels, b.lanes):
                centred = reader.load(pixel_in, c) - (means + c).load()
                y = op.activation.emit(centred * (scales + c).load() + (biases + c).load())
                writer.store(b.output(image) + pixel * result.pitch, c, y)


def _pixels_by_image(b: KernelBuilder) -> Iterator[tuple[Index, Index, Index]]:
    """This thread's share, as an image, a first pixel and an end."""
    pixels = b.output_type.pixels
    first, end = b.part(b.batch * pixels)
    with b.when(first < end):
        for image in b.range(first // pixels, (end + (pixels - 1)) // pixels):
            yield image, b.max(first - image * pixels, 0), b.min(end - image * pixels, pixels)


def _measure_channels(
    b: KernelBuilder, reader: Access, image: Pointer, means: Pointer, variances: Pointer
) -> None:
    """In blocks, each about the mean of those before it, so that a large mean upsets nothing."""
    (source,) = b.input_types
    pixels, vectors = source.pixels, ceil_div(source.shape[0], b.lanes)
    together, block = math.gcd(vectors, _VECTORS), max(math.isqrt(pixels), _LEAST_BLOCK)
    for first in b.range(0, vectors * b.lanes, together * b.lanes):
        channels = [first + i * b.lanes for i in range(together)]
        centres = [b.variable(reader.load(image, channel)) for channel in channels]
        totals, seen = [b.variable(b.splat(0.0)) for _ in channels], b.variable(b.splat(0.0))
        for start in b.range(0, pixels, block):
            sums, squares = ([b.variable(b.splat(0.0)) for _ in channels] for _ in range(2))
            for pixel in b.range(start, b.min(start + block, pixels)):
                for i, channel in enumerate(channels):
                    gap = reader.load(image + pixel * source.pitch, channel) - centres[i].value
                    sums[i].value += gap
                    squares[i].value += gap * gap
            seen.value = (seen.value + float(block)).at_most(float(pixels))
            for i in range(together):
                move = sums[i].value / seen.value
                centres[i].value += move
                totals[i].value += squares[i].value - sums[i].value * move
        for channel, centre, total in zip(channels, centres, totals, strict=True):
            (means + channel).store(centre.value)
            (variances + channel).store(total.value.at_least(0.0) / float(pixels))


def _pool_channels(means: Pointer, variances: Pointer, members: int) -> None:
    """Gives each channel of one group the moments of the whole group."""
    of_means, of_variances = (run(each, each, members) for each in (means, variances))
    mean = of_means.mean()
    variance = of_variances.mean() + of_means.mean(lambda x: (x - mean) * (x - mean))
    of_means.write(lambda _: mean)
    of_variances.write(lambda _: variance)


def _layer_norm(op: LayerNorm, b: KernelBuilder) -> PackedKernel:
    tables, emit = _gain_tables(b, op.gains, op.length), op.activation.emit
    for line in lines(b, op.axis, op.axis):
        if op.centred:
            mean, scale = line.moments(op.eps)
        else:
            mean, scale = b.splat(0.0), 1.0 / (line.mean(lambda x: x * x) + op.eps).sqrt()
        line.write(lambda x, weight, bias: emit((x - mean) * scale * weight + bias), tables)
    return b.packed(overwrites=0)


def _group_norm(op: GroupNorm, b: KernelBuilder) -> PackedKernel:
    channels, pixels = b.output_type.shape[0], b.output_type.pixels
    groups = op.groups or channels
    members = channels // groups
    weights, biases = _gain_tables(b, op.gains, channels)
    if b.output_type.channels_last:
        _group_norm_by_pixel(op, b, (weights, biases))
        return b.packed()
    for image, group in b.share_images(groups):
        source, result = b.input(0, image), b.output(image)
        start = group * (members * pixels)
        whole = run(source + start, result + start, members * pixels)
        mean, inverse_deviation = whole.moments(op.eps)
        for channel in b.range(group * members, (group + 1) * members):
            scale = inverse_deviation * (weights + channel).broadcast()
            plane = run(source + channel * pixels, result + channel * pixels, pixels)
            bias = (biases + channel).broadcast()
            plane.write(lambda x: op.activation.emit((x - mean) * scale + bias))
    return b.packed(overwrites=0)


def _softmax(op: Softmax, b: KernelBuilder) -> PackedKernel:
    for line in lines(b, op.axis, op.axis):
        largest = line.fold(Vector.maximum, -math.inf)
        total = line.sum(lambda x: (x - largest).exp())
        term = total.log() if op.log else 1.0 / total
        line.write(lambda x: x - largest - term if op.log else (x - largest).exp() * term)
    return b.packed(overwrites=0)


KERNELS = [
    OperatorKernel(LayerNorm, _layer_norm),
    OperatorKernel(GroupNorm, _group_norm),
    OperatorKernel(Softmax, _softmax),
]
