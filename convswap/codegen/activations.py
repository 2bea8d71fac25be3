"""Activations on vectors. Each keeps NaN, as torch does."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convswap.codegen.values import Value, Vector
from convswap.ir.spec import Activation

# erfc(z) = exp(-z*z) * P(1 / (1 + p*z)) to 1.5e-7 for z >= 0: Abramowitz and Stegun, 7.1.26.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# Adding this to a small float leaves the nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23


def activate(x: Vector, activation: Activation) -> Vector:
    match activation.kind:
        case "identity":
            return x
        case "relu":
            return x.at_least(0.0)
        case "clamp":
            return x.at_least(activation.low).at_most(activation.high)
        case "leaky_relu":
            return x.builder.select(x.compare("ogt", 0.0), x, x * activation.slope)
        case "sigmoid":
            return 1.0 / (1.0 + _exp(-x))
        case "silu":
            return x / (1.0 + _exp(-x))
        case "hardsigmoid":
            return _hard_gate(x)
        case "hardswish":
            return x * _hard_gate(x)
        case "gelu":
            return x * _normal_cdf(x)
        case "gelu_tanh":
            scale = -2 * math.sqrt(2 / math.pi)
            return x / (1.0 + _exp(x * (x * x * (0.044715 * scale) + scale)))
    raise NotImplementedError(activation.kind)


def _hard_gate(x: Vector) -> Vector:
    return (x + 3.0).at_least(0.0).at_most(6.0) * (1 / 6)


def _normal_cdf(x: Vector) -> Vector:
    b = x.builder
    negative = x.compare("olt", 0.0)
    z = b.select(negative, -x, x) * math.sqrt(0.5)
    tail = _polynomial(1.0 / (z * _ERFC_SCALE + 1.0), _ERFC_TERMS) * _exp(-(z * z)) * 0.5
    return b.select(negative, tail, 1.0 - tail)


def _exp(x: Vector) -> Vector:
    """2**n * exp(x - n*log(2)), which saturates to exactly 0 and infinity."""
    b = x.builder
    x = x.at_least(-88.0).at_most(89.0)
    rounded = x * math.log2(math.e) + (_ROUNDER + 127)
    remainder = x - (rounded - (_ROUNDER + 127)) * math.log(2)
    integers = f"<{b.lanes} x i32>"
    bits = b.emit(Value, integers, f"bitcast {rounded} to {integers}")
    exponent = b.emit(Value, integers, f"shl {bits}, splat (i32 23)")
    power = b.emit(Vector, b.vector_type, f"bitcast {exponent} to {b.vector_type}")
    return power * _polynomial(remainder, [1 / math.factorial(n) for n in range(7)])


def _polynomial(x: Vector, terms: Sequence[float]) -> Vector:
    total = x.builder.splat(terms[-1])
    for term in reversed(terms[:-1]):
        total = total * x + term
    return total
