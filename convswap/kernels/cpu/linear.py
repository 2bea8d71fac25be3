"""A generated classifier head.

    y[o] = activation(bias[o] + sum over k of w[o, k] * x[k])

Features are in the lanes, so weights stream in their own order. A few rows and images are summed
together, and their lanes are added up at the end.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from convswap.codegen.activations import activate
from convswap.codegen.kernel import ImageShape, KernelBuilder
from convswap.codegen.memory import round_up
from convswap.codegen.target import Target
from convswap.codegen.values import Int
from convswap.ir.region import Linear
from convswap.kernels.base import Step
from convswap.kernels.cpu.generated import pad_axis
from convswap.runtime.program import NativeStep
from convswap.support.errors import InputError

_ROWS = 4
_PREFETCH_FLOATS = 1024
# Beyond this, the inputs no longer stay in cache, and a blocked matrix product is faster.
_MOST_IMAGES = 16


def is_large(linear: Linear, target: Target) -> bool:
    """Whether the weights leave the cache between passes, so that a batch should go together."""
    return 4 * math.prod(linear.weight_shape) > target.l3_bytes // 2


def lone_linear_step(linear: Linear, shape: ImageShape, target: Target) -> Step:
    native = linear_step(linear, shape, target).alone
    return lambda x: native([x])[0] if len(x) <= _MOST_IMAGES else linear(x)


def linear_step(linear: Linear, shape: ImageShape, target: Target) -> NativeStep:
    outputs, features = linear.weight_shape
    weight, bias = linear.weights()
    for tensor, wanted in ((weight, (outputs, features)), (bias, (outputs,))):
        if tensor is not None and (tensor.shape != wanted or tensor.dtype != torch.float32):
            raise InputError(f"expected float32 of shape {wanted}, got {tuple(tensor.shape)}")
    b = KernelBuilder(target, [shape], (outputs, 1, 1))
    padded = round_up(features, b.lanes)

    def multiply(row_set: Int, first_image: Int, images: int) -> None:
        weights = b.constant(0) + row_set * (_ROWS * padded)
        sums = [[b.variable(b.splat(0.0)) for _ in range(_ROWS)] for _ in range(images)]
        for k in b.range(0, features, b.lanes):
            mask = b.mask(0, features - k) if features % b.lanes else None
            rows = [weights + (k * _ROWS + row * b.lanes) for row in range(_ROWS)]
            for start in rows:
                (start + _PREFETCH_FLOATS).prefetch()
            loaded = [start.load() for start in rows]
            for i, totals in enumerate(sums):
                x = (b.input(0, first_image + i) + k).load(mask)
                for total, weight in zip(totals, loaded, strict=True):
                    total.value = b.multiply_add(weight, x, total.value)
        first_row = row_set * _ROWS
        exist = b.mask(0, b.min(outputs - first_row, _ROWS))
        for i, totals in enumerate(sums):
            result = b.splat(0.0)
            for row, total in enumerate(totals):
                lanes = [b.lanes if lane == row else lane for lane in range(b.lanes)]
                result = result.shuffle(lanes, total.value.sum_lanes())
            result += (b.constant(1) + first_row).load(exist)
            (b.output(first_image + i) + first_row).store(
                activate(result, linear.activation), exist
            )

    together = target.registers // (2 * _ROWS)
    whole = b.batch - b.batch % together
    for row_set in b.share(math.ceil(outputs / _ROWS)):
        for image in b.range(0, whole, together):
            multiply(row_set, image, together)
        for image in b.range(whole, b.batch):
            multiply(row_set, image, 1)

    rows = pad_axis(pad_axis(weight.detach().numpy(), 0, _ROWS), 1, b.lanes)
    interleaved = rows.reshape(-1, _ROWS, padded // b.lanes, b.lanes).transpose(0, 2, 1, 3)
    biases = np.zeros(outputs, np.float32) if bias is None else bias.detach().numpy()
    return NativeStep(b.finish(), (interleaved, biases))
