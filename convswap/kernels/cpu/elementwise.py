"""Generated sums, gates, activations and copies, so that they need not break a stretch."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from convswap.codegen.activations import activate
from convswap.codegen.kernel import ImageShape, Kernel, KernelBuilder
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import Target
from convswap.codegen.values import Vector
from convswap.ir.region import Combine, Pointwise
from convswap.runtime.program import NativeStep

_FLAT_RUN = 1024


def combine_step(combine: Combine, shapes: list[ImageShape], target: Target) -> NativeStep:
    def compute(a: Vector, b: Vector) -> Vector:
        return activate(a + b if combine.kind == "add" else a * b, combine.activation)

    return NativeStep(_generate(shapes, 0, compute, target))


def pointwise_step(pointwise: Pointwise, shape: ImageShape, target: Target) -> NativeStep:
    activation = pointwise.activation
    if pointwise.affine is None:
        return NativeStep(_generate([shape], 0, lambda x: activate(x, activation), target))
    constants = tuple(np.asarray(each.detach().float().cpu()) for each in pointwise.affine())
    kernel = _generate(
        [shape], 2, lambda x, scale, shift: activate(x * scale + shift, activation), target
    )
    return NativeStep(kernel, constants)


def copy_step(shape: ImageShape, target: Target) -> NativeStep:
    return NativeStep(_generate([shape], 0, lambda x: x, target))


def _generate(
    shapes: list[ImageShape], constants: int, compute: Callable[..., Vector], target: Target
) -> Kernel:
    """compute(inputs..., constants...), where constants and 1x1 maps have a value per channel."""
    out_shape = max(shapes)
    b = KernelBuilder(target, shapes, out_shape)
    floats = math.prod(out_shape)
    per_channel = constants or min(shapes) != out_shape
    length = floats // out_shape[0] if per_channel else _FLAT_RUN
    runs = ceil_div(floats, length)
    for item in b.share(b.batch * runs):
        image, run = item.split(runs)
        sources = [b.input(i, image) for i in range(len(shapes))]
        fixed = {i: (sources[i] + run).broadcast() for i, s in enumerate(shapes) if s != out_shape}
        factors = [(b.constant(i) + run).broadcast() for i in range(constants)]
        end = b.min((run + 1) * length, floats)
        for x in b.range(run * length, end, b.lanes):
            mask = b.mask(0, end - x) if length % b.lanes or floats % b.lanes else None
            inputs = [fixed[i] if i in fixed else (s + x).load(mask) for i, s in enumerate(sources)]
            (b.output(image) + x).store(compute(*inputs, *factors), mask)
    return b.finish(overwrites=shapes.index(out_shape))
