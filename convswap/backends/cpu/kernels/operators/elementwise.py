"""Kernels in which each result depends on one position of each input, and changes of layout."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.shuffles import transpose
from convswap.backends.cpu.codegen.values import ROUNDER, Flag, Index, Int, Pointer, Vector
from convswap.backends.cpu.kernels.access import (
    Access,
    as_bfloat16,
    clamped_to_bytes,
    nearest_integers,
    per_channel,
    plain_nan,
)
from convswap.backends.cpu.kernels.generated import offset_of
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.ir.ops.elementwise import ARITHMETIC, COMPARISONS, Combine, Convert, Pointwise
from convswap.ir.ops.moves import dense_steps
from convswap.ir.precision import QUAD

_FLAT_RUN = 1024
_PREDICATES = dict(zip(COMPARISONS, ("ogt", "oge", "olt", "ole", "oeq", "une"), strict=True))


def _where(flag: Flag, chosen: Vector | float, otherwise: Vector | float) -> Vector:
    return flag.builder.select(flag, flag.builder.splat(chosen), flag.builder.splat(otherwise))


def _floor(x: Vector) -> Vector:
    """Below 2**22, without an instruction that some targets lack."""
    nearest = (x + ROUNDER) - ROUNDER
    return _where(nearest.compare("ogt", x), nearest - 1.0, nearest)


# Python's own operators work on vectors as they do on tensors.
_ON_VECTORS: dict[str, Callable[[Vector, Vector], Vector]] = ARITHMETIC | {
    "maximum": Vector.maximum,
    "minimum": Vector.minimum,
    "map_prelu": lambda x, slope: _where(x.compare("ogt", 0.0), x, x * slope),
    **{
        name: partial(lambda how, x, y: _where(x.compare(how, y), 1.0, 0.0), predicate)
        for name, predicate in _PREDICATES.items()
    },
    "map_if": lambda x, truth: _where(truth.compare("une", 0.0), x, 0.0),
    "map_unless": lambda x, truth: _where(truth.compare("une", 0.0), 0.0, x),
    "map_floor_divide": lambda whole, divisor: _floor(whole / divisor),
}


def elementwise(
    b: KernelBuilder, compute: Callable[..., Vector], constants: Sequence[Tensor] = ()
) -> PackedKernel:
    """compute(inputs..., constants...). Each broadcasts, and a 1-D constant is per channel.

    If they are channels-last, inputs may only be whole or 1x1, and constants only per channel.
    """
    inputs, output = b.input_types, b.output_type
    (_channels_last if output.channels_last else _planar)(b, compute, constants)
    shapes = [type_.shape for type_ in inputs]
    return b.packed(overwrites=shapes.index(output.shape) if output.shape in shapes else None)


def _planar(b: KernelBuilder, compute: Callable[..., Vector], constants: Sequence[Tensor]) -> None:
    tables = [b.carry(per_channel(constant.flatten())) for constant in constants]
    shapes = [type_.shape for type_ in (b.output_type, *b.input_types)]
    shapes += [(*constant.shape, 1, 1)[:3] for constant in constants]
    *outer, (length, along_row) = _axes(shapes)
    pieces = ceil_div(length, _FLAT_RUN)
    for image, *places, piece in b.share_images(*(size for size, _ in outer), pieces):
        offsets = [offset_of(places, [steps[i] for _, steps in outer]) for i in range(len(shapes))]
        starts = [b.output(image), *(b.input(i, image) for i in range(len(b.input_types))), *tables]
        result, *sources = map(Pointer.__add__, starts, offsets)
        fixed = {i: each.broadcast() for i, each in enumerate(sources) if not along_row[i + 1]}
        for x in b.range(piece * _FLAT_RUN, b.min((piece + 1) * _FLAT_RUN, length), b.lanes):
            mask = b.tail_mask(length, x)
            values = [fixed[i] if i in fixed else (s + x).load(mask) for i, s in enumerate(sources)]
            (result + x).store(compute(*values), mask)


def _axes(shapes: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
    """The fewest axes of the first shape, each with every shape's step: 0 where it broadcasts."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shapes[0]):
        steps = [dense_steps(shape)[axis] * (shape[axis] > 1) for shape in shapes]
        if size > 1 and axes and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size > 1:
            axes.append((size, steps))
    return axes or [(1, [0] * len(shapes))]


def _channels_last(
    b: KernelBuilder, compute: Callable[..., Vector], constants: Sequence[Tensor]
) -> None:
    sources = [Access(b, type_) for type_ in b.input_types]
    result, pixels = Access(b, b.output_type), b.output_type.pixels
    tables = [b.carry(per_channel(constant)) for constant in constants]
    for image, pixel in b.share_images(pixels):
        starts = [
            b.input(i, image) + (pixel * type_.pitch if type_.pixels > 1 else 0)
            for i, type_ in enumerate(b.input_types)
        ]
        for channel in b.range(0, b.output_type.shape[0], b.lanes):
            values = [each.load(at, channel) for each, at in zip(sources, starts, strict=True)]
            value = compute(*values, *((table + channel).load() for table in tables))
            result.store(b.output(image) + pixel * b.output_type.pitch, channel, value)


def convert(b: KernelBuilder) -> PackedKernel:
    (source,), result = b.input_types, b.output_type
    if source.channels_last == result.channels_last:
        return elementwise(b, lambda x: x)
    access = Access(b, source if source.channels_last else result)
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
    assert access.bytes is not None
    sensitivities = access.bytes.sensitivities
    channels, pixels = b.output_type.shape[0], b.output_type.pixels
    gains, zeros = access.gains, access.zeros
    tables = [((gains + c).broadcast(), (zeros + c).broadcast()) for c in range(channels)]
    for image, x, planes in _vectors_of_pixels(b):
        mask = b.tail_mask(pixels, x)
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
    for image, run in b.share_images(runs):
        x = b.integer(run * b.lanes)
        mask = b.tail_mask(pixels, x)
        yield image, x, [(b.input(0, image) + (c * pixels + x)).load(mask) for c in range(channels)]


def _one_pixel(b: KernelBuilder, access: Access) -> None:
    channels = b.output_type.shape[0]
    for image in b.share(b.batch):
        source, result = b.input(0, image), b.output(image)
        for channel in b.range(0, channels, b.lanes):
            mask = b.tail_mask(channels, channel)
            if b.output_type.channels_last:
                access.store(result, channel, plain_nan((source + channel).load(mask)))
            else:
                (result + channel).store(access.load(source, channel), mask)


def _in_squares(b: KernelBuilder, access: Access) -> None:
    """Squares that overhang the map repeat its last pixel and its last channel."""
    channels, pixels = b.output_type.shape[0], b.output_type.pixels
    pitch = b.output_type.pitch or b.input_types[0].pitch
    runs = ceil_div(pixels, b.lanes)
    for image, run in b.share_images(runs):
        source, result, x = b.input(0, image), b.output(image), run * b.lanes
        mask = b.tail_mask(pixels, x)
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


def _combine(op: Combine, b: KernelBuilder) -> PackedKernel:
    constants, on_vectors = [], _ON_VECTORS[op.kind]
    if op.constant is not None and b.output_type.channels_last:
        constants = [op.constant.flatten().expand(b.output_type.shape[0])]
    elif op.constant is not None:
        constants = [torch.atleast_3d(op.constant)]
    return elementwise(b, lambda x, y: op.activation.emit(on_vectors(x, y)), constants)


def _pointwise(op: Pointwise, b: KernelBuilder) -> PackedKernel:
    activate = op.activation.emit
    if op.affine is None:
        return elementwise(b, activate)
    terms = [term.expand(b.output_type.shape[0]).contiguous() for term in op.affine()]
    return elementwise(b, lambda x, scale, shift: activate(x * scale + shift), terms)


KERNELS = [
    OperatorKernel(Combine, _combine),
    OperatorKernel(Pointwise, _pointwise),
    OperatorKernel(Convert, lambda _, b: convert(b)),
]
