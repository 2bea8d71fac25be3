"""One step of a block's matrix product, whose sums stay in registers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from convswap.codegen.builder import Variable
from convswap.codegen.dot import Dot, MultiplyAdd, widened
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import Target
from convswap.codegen.values import Integers, Pointer

Sums = Sequence[Sequence[Variable[Integers]]]  # [pixel or tile][vector of output channels]
_SMALL_BLOCK = 10


def add_products(
    sums: Sums, words: Sequence[Pointer], weights: Pointer, dot: Dot, multiply_add: MultiplyAdd
) -> None:
    """sums[i][v] += the word at words[i] times weights[v]. Weights with no register reload."""
    b, vectors = weights.builder, len(sums[0])
    addresses = [weights.of("i32") + v * b.lanes for v in range(vectors)]
    room = b.target.registers - dot.spare_registers - len(sums) * vectors
    held = [address.load_integers(b.lanes, 32) for address in addresses[: max(room, 0)]]
    for address, totals in zip(words, sums, strict=True):
        word = address.broadcast_word()
        reloaded = [each.load_integers(b.lanes, 32, afresh=True) for each in addresses[len(held) :]]
        for total, weight in zip(totals, held + reloaded, strict=True):
            total.value = multiply_add(total.value, word, weight).settled()


@contextlib.contextmanager
def narrow_sums(sums: Sums) -> Iterator[Sums]:
    """16-bit sums for one run of steps, which are added to `sums` at its end."""
    b = sums[0][0].value.builder
    narrow = [[b.variable(b.zeros(16)) for _ in totals] for totals in sums]
    yield narrow
    for totals, parts in zip(sums, narrow, strict=True):
        for total, part in zip(totals, parts, strict=True):
            total.value += widened(part.value)


def unrolling(sums: Sums, steps: int) -> int:
    """A divisor of `steps`. A large block gains little from it."""
    if len(sums) * len(sums[0]) <= _SMALL_BLOCK:
        return math.gcd(steps, 4)
    return math.gcd(steps, 2) if sums[0][0].value.builder.target.issue_bound else 1


def block_length(count: int, vectors: int, most: int, target: Target, dot: Dot) -> int:
    """How many of `count` pixels or tiles to take together, so that least is wasted."""
    # x86 can multiply straight from memory, though that may be issued as two instructions.
    held = vectors - (vectors > 2 and target.x86 and not target.issue_bound)
    most = max(min((target.registers - dot.spare_registers - held) // vectors, most, count), 1)
    return best_length(count, most)


def best_length(count: int, most: int) -> int:
    """Loading a block's weights counts as half a pixel more."""
    return min(range(most, 0, -1), key=lambda length: ceil_div(count, length) * (length + 0.5))
