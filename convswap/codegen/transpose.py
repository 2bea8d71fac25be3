"""Transposes a square of vectors in registers."""

from __future__ import annotations

from convswap.codegen.values import Vector

_QUAD = 4  # floats in 128 bits, within which shuffles are cheapest


def transpose(rows: list[Vector]) -> list[Vector]:
    """Every shuffle here is a single instruction on SSE, AVX2, AVX-512 and NEON."""
    lanes = len(rows)
    quads = range(0, lanes, _QUAD)

    def within_quads(picks: tuple[int, ...]) -> list[int]:
        return [quad + pick for quad in quads for pick in picks]

    def alternate_quads(first: int) -> list[int]:
        return [lane for lane in range(2 * lanes) if lane // _QUAD % 2 == first]

    stages = [
        (within_quads((0, lanes, 1, lanes + 1)), within_quads((2, lanes + 2, 3, lanes + 3))),
        (within_quads((0, 1, lanes, lanes + 1)), within_quads((2, 3, lanes + 2, lanes + 3))),
    ]
    stages += [(alternate_quads(0), alternate_quads(1))] * (lanes.bit_length() - 3)
    vectors = list(rows)
    for stage, (low, high) in enumerate(stages):
        for i in (i for i in range(lanes) if not i >> stage & 1):
            j = i + (1 << stage)
            a, b = vectors[i], vectors[j]
            vectors[i], vectors[j] = a.shuffle(low, b), a.shuffle(high, b)
    # The first two stages leave the middle two columns of each quad exchanged.
    return [vectors[i] for i in within_quads((0, 2, 1, 3))]
