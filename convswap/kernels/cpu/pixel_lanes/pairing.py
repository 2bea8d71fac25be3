"""Paired products: Winograd's inner product (1968), which gives half of the work to the adders.

    x1 w1 + x2 w2 = (x1 + w2) (x2 + w1) - x1 x2 - w1 w2

The last two terms are corrections, summed once for each pixel and once for each filter. A step is
one plain product and one pair, which keeps two multipliers and two adders equally busy.

Sums such as x1 + w2 lose the smaller operand's digits, so both are brought to one scale by powers
of two. Each channel's weights are scaled to a largest of about 1 and its inputs the other way, so
that an input measures what it adds to some output. Then each filter and each pixel is scaled to
about 1. A pixel or a filter of zeros gets an undoing factor of 0, and so gives exactly the bias.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from convswap.codegen.builder import Variable
from convswap.codegen.target import Target
from convswap.codegen.values import Integers, Vector
from convswap.kernels.cpu.generated import Floats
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
    scaled = torch.div(
        filters, torch.from_numpy(scales).clamp(min=2.0**-126), out=result[..., :-2, :]
    )
    places = torch.tensor(firsts, dtype=torch.int64, device="cpu")
    result[..., -2, :] = -(
        scaled.index_select(-2, places) * scaled.index_select(-2, places + 1)
    ).sum(-2)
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
        total.value = b.emit(
            Vector, one.type, f"call {one.type} {assembly}({one}, {other}, {total.value})"
        )
    else:
        total.value = b.multiply_add(one, other, total.value)
