"""GroupNorm of a channels-last map.

Threads share out pixels, since sharing out channels would have them write the same cache lines.
A kernel cannot wait, so each thread measures the whole of every image that it has part of.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div
from convswap.codegen.values import Index, Pointer
from convswap.ir.activations import Activation
from convswap.kernels.cpu import lines
from convswap.kernels.cpu.channels_last.access import Access

_VECTORS = 4  # that are summed together
_LEAST_BLOCK = 64


def group_norm(
    b: KernelBuilder, groups: int, eps: float, gains: Sequence[Pointer], activation: Activation
) -> None:
    (source,), result, (weights, biases) = b.input_types, b.output_type, gains
    reader, writer = Access.carried(b, source), Access.carried(b, result)
    channels = result.shape[0]
    means, variances, scales = (b.scratch(result.padded_channels) for _ in range(3))
    for image, first, end in _pixels_by_image(b):
        _measure_channels(b, reader, b.input(0, image), means, variances)
        for start in b.range(0, channels if groups < channels else 0, channels // groups):
            _pool_channels(means + start, variances + start, channels // groups)
        for c in b.range(0, channels, b.lanes):
            (scales + c).store((weights + c).load() / ((variances + c).load() + eps).sqrt())
        for pixel in b.range(first, end):
            pixel_in = b.input(0, image) + pixel * source.pitch
            for c in b.range(0, channels, b.lanes):
                centred = reader.load(pixel_in, c) - (means + c).load()
                y = activation.emit(centred * (scales + c).load() + (biases + c).load())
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
    of_means, of_variances = (lines.run(each, each, members) for each in (means, variances))
    mean = of_means.mean()
    variance = of_variances.mean() + of_means.mean(lambda x: (x - mean) * (x - mean))
    of_means.write(lambda _: mean)
    of_variances.write(lambda _: variance)
