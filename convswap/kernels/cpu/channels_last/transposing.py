"""Converts between planar and channels-last values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import torch

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import Target
from convswap.codegen.transpose import transpose
from convswap.codegen.values import Index, Int, Vector
from convswap.ir.quantization import QUAD
from convswap.ir.types import ValueType
from convswap.kernels.cpu.channels_last.access import (
    Access,
    as_bfloat16,
    clamped_to_bytes,
    nearest_integers,
    plain_nan,
)


def transposing(source: ValueType, result: ValueType, target: Target) -> PackedKernel:
    b = KernelBuilder(target, [source], result)
    access = Access.carried(b, source if source.channels_last else result)
    if result.pitch == QUAD and result.element == torch.bfloat16:
        _to_pairs(b)
    elif result.pitch == QUAD:
        _to_quads(b, access)
    elif result.pixels == 1:
        _one_pixel(b, access)
    else:
        _in_squares(b, access)
    return b.packed()


def _to_quads(b: KernelBuilder, access: Access) -> None:
    """A pixel's few channels fill one lane."""
    assert access.gains is not None and access.zeros is not None and access.bytes is not None
    sensitivities = access.bytes.sensitivities
    channels, pixels = b.output_type.shape[0], b.output_type.pixels
    tables = [
        ((access.gains + c).broadcast(), (access.zeros + c).broadcast()) for c in range(channels)
    ]
    for image, x, planes in _vectors_of_pixels(b):
        mask = b.mask(0, pixels - x) if pixels % b.lanes else None
        scaled = [plane * gain + zero for plane, (gain, zero) in zip(planes, tables, strict=True)]
        whole = list(map(nearest_integers, scaled))
        parts = [clamped_to_bytes(each) << 8 * c for c, each in enumerate(whole)]
        quads = functools.reduce(operator.or_, parts)
        (b.output(image).of("float") + x).store(quads.as_floats(), mask)
        access.bytes.count(scaled, whole, lambda c: (sensitivities + c).broadcast(), image)


def _to_pairs(b: KernelBuilder) -> None:
    """A pixel's few channels fill two lanes, with zeros after them."""
    pixels, half = b.output_type.pixels, b.lanes // 2
    for image, x, planes in _vectors_of_pixels(b):
        planes = [*map(plain_nan, planes), *[b.splat(0.0)] * (QUAD - len(planes))]
        low, high = (as_bfloat16(planes[i : i + 2], natively=True) for i in (0, 2))
        for first in (0, half):
            order = [c * b.lanes + first + i for i in range(half) for c in range(QUAD)]
            mask = b.mask(0, 2 * (pixels - x - first)) if pixels % b.lanes else None
            words = low.shuffle(order, high).as_floats()
            (b.output(image).of("float") + 2 * (x + first)).store(words, mask)


def _vectors_of_pixels(b: KernelBuilder) -> Iterator[tuple[Index, Int, list[Vector]]]:
    """Loop over this thread's share: an image, a first pixel, and a vector from each plane."""
    channels, pixels = b.output_type.shape[0], b.output_type.pixels
    runs = ceil_div(pixels, b.lanes)
    for item in b.share(b.batch * runs):
        image, run = item.split(runs)
        x = b.integer(run * b.lanes)
        mask = b.mask(0, pixels - x) if pixels % b.lanes else None
        yield image, x, [(b.input(0, image) + (c * pixels + x)).load(mask) for c in range(channels)]


def _one_pixel(b: KernelBuilder, access: Access) -> None:
    channels = b.output_type.shape[0]
    for image in b.share(b.batch):
        source, result = b.input(0, image), b.output(image)
        for channel in b.range(0, channels, b.lanes):
            mask = b.mask(0, channels - channel) if channels % b.lanes else None
            if b.output_type.channels_last:
                access.store(result, channel, plain_nan((source + channel).load(mask)))
            else:
                (result + channel).store(access.load(source, channel), mask)


def _in_squares(b: KernelBuilder, access: Access) -> None:
    """Squares that overhang the map repeat its last pixel and its last channel."""
    channels, pixels = b.output_type.shape[0], b.output_type.pixels
    pitch = b.output_type.pitch or b.input_types[0].pitch
    runs = ceil_div(pixels, b.lanes)
    for item in b.share(b.batch * runs):
        image, run = item.split(runs)
        source, result, x = b.input(0, image), b.output(image), run * b.lanes
        mask = b.mask(0, pixels - x) if pixels % b.lanes else None
        starts = [b.min(x + i, pixels - 1) * pitch for i in range(b.lanes)]
        for channel in b.range(0, channels, b.lanes):
            planes = [b.min(channel + i, channels - 1) * pixels + x for i in range(b.lanes)]
            # Backwards, so that the true last one is stored after those that stand in for it.
            if b.output_type.channels_last:
                square = transpose([(source + plane).load(mask) for plane in planes])
                for start, vector in zip(starts[::-1], square[::-1], strict=True):
                    access.store(result + start, channel, plain_nan(vector))
            else:
                square = transpose([access.load(source + start, channel) for start in starts])
                for plane, vector in zip(planes[::-1], square[::-1], strict=True):
                    (result + plane).store(vector, mask)
