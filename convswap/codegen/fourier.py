"""Straight-line discrete Fourier transforms, one independent transform in each lane."""

from __future__ import annotations

import cmath
import math
from dataclasses import dataclass

from convswap.codegen.values import Vector


@dataclass(frozen=True)
class Complex:
    real: Vector
    imag: Vector

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def scaled(self, factor: float) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def rotated(self, turns: int, of: int) -> Complex:
        """Times exp(2 pi i * turns / of)."""
        if 4 * turns % of == 0:
            return self.times_i().rotated(4 * turns // of % 4 - 1, 4) if turns % of else self
        unit = cmath.exp(2j * math.pi * turns / of)
        return Complex(
            self.real * unit.real - self.imag * unit.imag,
            self.real * unit.imag + self.imag * unit.real,
        )


def dft(values: list[Complex], sign: int) -> list[Complex]:
    """X[k] = sum of values[n] * exp(sign * 2 pi i * n * k / N), by mixed-radix Cooley-Tukey."""
    size = len(values)
    if size == 1:
        return values
    if size == 2:
        return [values[0] + values[1], values[0] - values[1]]
    radix = (
        4 if size % 4 == 0 and size > 4 else next(p for p in range(2, size + 1) if size % p == 0)
    )
    if radix == size:
        return _odd_dft(values, sign)
    parts = [dft(values[first::radix], sign) for first in range(radix)]
    columns = [
        dft([part[k].rotated(sign * j * k, size) for j, part in enumerate(parts)], sign)
        for k in range(size // radix)
    ]
    return [column[j] for j in range(radix) for column in columns]


def _odd_dft(values: list[Complex], sign: int) -> list[Complex]:
    """By the definition, pairing n with -n so that every factor is real."""
    size, half = len(values), range(1, len(values) // 2 + 1)
    sums = {n: values[n] + values[-n] for n in half}
    differences = {n: values[n] - values[-n] for n in half}
    results = [sum(sums.values(), values[0])] * size
    for k in half:
        angles = {n: 2 * math.pi * n * k / size for n in half}
        even = sum((sums[n].scaled(math.cos(angles[n])) for n in half), values[0])
        sines = [differences[n].scaled(sign * math.sin(angles[n])) for n in half]
        odd = sum(sines[1:], sines[0]).times_i()
        results[k], results[-k] = even + odd, even - odd
    return results
