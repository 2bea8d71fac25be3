"""Kernels for products of two activations. Columns are in the lanes, and rows are broadcast."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from convswap.backends.cpu.codegen.builder import Variable
from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.values import Flag, Index, Pointer, Vector
from convswap.backends.cpu.kernels.generated import offset_of, pad_axis
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.ir.ops.moves import dense_steps
from convswap.ir.ops.products import Attention, MatMul, Strided

_KEYS_PER_BLOCK = 96  # whose scores stay in the nearest cache
_LOWEST = float(np.finfo(np.float32).min)

_Sums = list[list[Variable[Vector]]]


class _Tiling:
    """A tile is a few rows by a few vectors of columns, whose sums stay in registers."""

    def __init__(self, b: KernelBuilder, result: Strided) -> None:
        self._b, (*self._stack, _, self.columns) = b, result.sizes
        vectors = ceil_div(self.columns, b.lanes)
        widths = (4, 3) if b.target.registers > 16 else (3, 2)
        self.vectors = min(vectors, min(widths, key=lambda width: round_up(vectors, width)))
        self.rows = min((b.target.registers - 1) // self.vectors - 1, 6)
        self.width = self.vectors * b.lanes

    def share(self) -> Iterator[tuple[Index, Callable[[Sequence[int]], Index], Index]]:
        """Loop over this chunk: an image, a matrix's offset for given steps, and a first column."""
        tiles = ceil_div(self.columns, self.width)
        for image, *places, tile in self._b.share_images(*self._stack, tiles):
            yield image, partial(offset_of, places), tile * self.width

    def masks(self, first: Index) -> list[Flag | None]:
        b, exact = self._b, self.columns % self.width == 0
        return [
            None if exact else b.mask(0, self.columns - first - v * b.lanes)
            for v in range(self.vectors)
        ]

    def slots(self, panel: Pointer, row: Index) -> list[Pointer]:
        return [panel + (row * self.width + v * self._b.lanes) for v in range(self.vectors)]

    def accumulate(
        self, sums: _Sums, factors: Pointer, steps: Sequence[int], panel: Pointer, terms: int
    ) -> None:
        """sums[row] += factors[row, term] * panel[term]"""
        b = self._b
        for term in b.range(terms):
            columns = [slot.load() for slot in self.slots(panel, term)]
            own = factors + term * steps[1]
            for row, totals in enumerate(sums):
                factor = (own + row * steps[0]).broadcast()
                for total, column in zip(totals, columns, strict=True):
                    total.value = b.multiply_add(factor, column, total.value)

    def zeros(self, rows: int) -> _Sums:
        b = self._b
        return [[b.variable(b.splat(0.0)) for _ in range(self.vectors)] for _ in range(rows)]

    def stage(
        self, panel: Pointer, source: Pointer, of: Strided, first: Index, scale: float
    ) -> None:
        """Copy the tile's columns of every row, with zeros for those that do not exist."""
        masks = self.masks(first)
        for row in self._b.range(of.sizes[-2]):
            for v, (slot, mask) in enumerate(zip(self.slots(panel, row), masks, strict=True)):
                at = row * of.steps[-2] + first + v * self._b.lanes
                slot.store((source + at).load(mask) * scale)


def _matmul(op: MatMul, b: KernelBuilder) -> PackedKernel:
    (left, right), result, tiling = op.operands, op.result, _Tiling(b, op.result)
    rows, terms = left.sizes[-2:]
    panel = b.scratch(terms * tiling.width)
    for image, offset, first in tiling.share():
        columns = b.input(1, image) + (offset(right.steps) + right.start)
        tiling.stage(panel, columns, right, first, 1)
        factors = b.input(0, image) + (offset(left.steps) + left.start)
        out, masks = b.output(image) + (offset(result.steps) + first), tiling.masks(first)
        for row, count in b.pieces(rows, tiling.rows):
            sums = tiling.zeros(count)
            tiling.accumulate(sums, factors + row * left.steps[-2], left.steps[-2:], panel, terms)
            for i, totals in enumerate(sums):
                for v, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    (out + ((row + i) * result.steps[-2] + v * b.lanes)).store(total.value, mask)
    return b.packed()


def _attention(op: Attention, b: KernelBuilder) -> PackedKernel:
    """A tile of queries meets the keys a block at a time, so the scores are never stored whole.

    Each block is exponentiated against the largest score so far, and the earlier sums are scaled
    down whenever that grows.
    """
    (queries, keys, values), result, tiling = op.operands, op.result, _Tiling(b, op.result)
    (depth, key_count), features = keys.sizes[-2:], values.sizes[-2]
    block = round_up(ceil_div(key_count, ceil_div(key_count, _KEYS_PER_BLOCK)), tiling.rows)
    staged, scores, waiting = (b.scratch(n * tiling.width) for n in (depth, block, features))
    biases, bias_steps = _bias_table(op, b, tiling.width)

    def meet(first_key: Index, count: int) -> None:
        before = [each.value for each in largest]
        for row, rows in b.pieces(count, tiling.rows):
            sums, key = tiling.zeros(rows), first_key + row
            factors = key_at + key * keys.steps[-1]
            tiling.accumulate(sums, factors, keys.steps[:-3:-1], staged, depth)
            for i, totals in enumerate(sums):
                for v, slot in enumerate(tiling.slots(scores, row + i)):
                    score = totals[v].value
                    if bias_at is not None:
                        score += (bias_at + ((key + i) * bias_steps[-2] + v * b.lanes)).load()
                    slot.store(score)
                    largest[v].value = largest[v].value.at_least(score)
        shrink = [(old - new.value).exp() for old, new in zip(before, largest, strict=True)]
        for weight, factor in zip(weights, shrink, strict=True):
            weight.value *= factor
        for row in b.range(count):
            slots = tiling.slots(scores, row)
            gaps = [slot.load() - most.value for slot, most in zip(slots, largest, strict=True)]
            powers = b.in_step(Vector.exp, gaps)
            for slot, weight, power in zip(slots, weights, powers, strict=True):
                slot.store(power)
                weight.value += power
        for row, rows in b.pieces(features, tiling.rows):
            places = [tiling.slots(waiting, row + i) for i in range(rows)]
            sums = [
                [b.variable(p.load() * s) for p, s in zip(own, shrink, strict=True)]
                for own in places
            ]
            factors = value_at + (row * values.steps[-2] + first_key * values.steps[-1])
            tiling.accumulate(sums, factors, values.steps[-2:], scores, count)
            for place, total in zip(itertools.chain(*places), itertools.chain(*sums), strict=True):
                place.store(total.value)

    for image, offset, first in tiling.share():
        query_at, key_at, value_at = (
            b.input(i, image) + (offset(each.steps) + each.start)
            for i, each in enumerate(op.operands)
        )
        bias_at = None if biases is None else biases + (offset(bias_steps) + first)
        tiling.stage(staged, query_at, queries, first, op.scale)
        for at in b.range(0, features * tiling.width, b.lanes):
            (waiting + at).store(b.splat(0.0))
        largest = [b.variable(b.splat(_LOWEST)) for _ in range(tiling.vectors)]
        (weights,) = tiling.zeros(1)
        for first_key, count in b.pieces(key_count, block):
            meet(first_key, count)
        # The largest score has a weight of 1, so only a query with no key at all has less.
        shares = [1.0 / (w.value.at_least(1.0) if op.zeros_if_masked else w.value) for w in weights]
        out, masks = b.output(image) + (offset(result.steps) + first), tiling.masks(first)
        for row in b.range(features):
            for v, slot in enumerate(tiling.slots(waiting, row)):
                place = out + (row * result.steps[-2] + v * b.lanes)
                place.store(slot.load() * shares[v], masks[v])
    return b.packed()


def _bias_table(op: Attention, b: KernelBuilder, width: int) -> tuple[Pointer | None, list[int]]:
    """With whole tiles of queries, and its steps. It stays unexpanded along every other axis."""
    if op.bias is None or not (bias := op.bias()).any():
        return None, []
    sizes = op.result.sizes
    bias = bias.to("cpu", torch.float32).view(*[1] * (len(sizes) - bias.dim()), *bias.shape)
    table = pad_axis(bias.expand(*bias.shape[:-1], sizes[-1]).numpy(), bias.dim() - 1, width)
    steps = [step * (n > 1) for n, step in zip(table.shape, dense_steps(table.shape), strict=True)]
    return b.carry(np.ascontiguousarray(table)), steps


KERNELS = [OperatorKernel(MatMul, _matmul), OperatorKernel(Attention, _attention)]
