"""Dot products within each 32-bit lane: a row for each element and way that processors do them.

Where the target lacks a row's instruction, plain IR computes the same bits. So every row's packing
and loops run on any processor.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Integers, Pointer, Value, Vector

# (sums, inputs, weights) to the new sums. Float sums are passed as their bits.
MultiplyAdd = Callable[[Integers, Integers, Integers], Integers]


@dataclass(frozen=True)
class Dot:
    of_elements: MultiplyAdd  # a lane of inputs, such as four bytes, by as many signed weights
    of_words: MultiplyAdd  # two signed 16-bit numbers by two
    # With 16, a lane has two sums, which the weights must keep from overflowing until `widened`.
    sum_width: int = 32
    spare_registers: int = 1  # for the inputs, and for a product that is added separately
    flip: int = 0  # inputs are exclusive-ored with this, where the instruction takes them as signed


def dot_for(target: Target, precision: str = "int8") -> Dot:
    ways = {"int8": target.dot, "bfloat16": "native" if target.has_bfloat16 else "widened"}
    return _TABLE[precision, ways[precision]]


def widened(narrow_sums: Integers) -> Integers:
    return _word_pairs(narrow_sums, narrow_sums.filled(1))


def picking_span(target: Target) -> int:
    """How many neighbouring bytes one instruction can pick from, for every lane."""
    return 64 if target.lanes == 16 and target.has("avx512vbmi") else 16


def load_span(address: Pointer) -> Integers:
    b = address.builder
    span = picking_span(b.target)
    return address.load_integers(span, 8).shuffle([i % span for i in range(4 * b.lanes)])


def pick(span: Integers, positions: Integers) -> Integers:
    """For each byte of `positions`, that byte of what `load_span` gave."""
    b, positions = span.builder, positions.regrouped(8)
    if picking_span(b.target) == 64:
        return b.call(Integers, span.type, "llvm.x86.avx512.permvar.qi.512", span, positions)
    if not b.target.x86:
        return b.call(Integers, span.type, "llvm.aarch64.neon.tbl1.v16i8", span, positions)
    names = ("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
    if (picked := _x86(b.target, names, 8, span, positions)) is not None:
        return picked
    picked = span
    for lane in range(span.count):
        position = b.assign(f"extractelement {positions}, i32 {lane}")
        byte = b.assign(f"extractelement {span}, i8 {position}")
        picked = b.emit(Integers, span.type, f"insertelement {picked}, i8 {byte}, i32 {lane}")
    return picked


def _vnni_bytes(sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    if _has_vnni(sums.builder.target):
        return _vnni("vpdpbusd", sums, inputs, weights)
    x, w = inputs.regrouped(16), weights.regrouped(16)
    return sums + _word_pairs(x & 0xFF, w << 8 >> 8) + _word_pairs(x >> 8 & 0xFF, w >> 8)


def _vnni_words(sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    if _has_vnni(sums.builder.target):
        return _vnni("vpdpwssd", sums, inputs, weights)
    return _pair_words(sums, inputs, weights)


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and target.lanes <= 8)


def _vnni(name: str, sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    b = sums.builder
    operands = (inputs.regrouped(32), weights.regrouped(32))
    return b.call(Integers, sums.type, f"llvm.x86.avx512.{name}.{32 * b.lanes}", sums, *operands)


def _pair_bytes(sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    names = ("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
    pairs = _x86(sums.builder.target, names, 16, inputs.regrouped(8), weights.regrouped(8))
    if pairs is not None:
        return sums + pairs
    pairs = _plain(inputs, weights, 8, 2, False)
    return sums + pairs.intrinsic("smin", 2**15 - 1).intrinsic("smax", -(2**15)).resized(16)


def _pair_words(sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    return sums + _word_pairs(inputs, weights)


def _word_pairs(inputs: Integers, weights: Integers) -> Integers:
    names = ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
    pairs = _x86(inputs.builder.target, names, 32, inputs.regrouped(16), weights.regrouped(16))
    return _plain(inputs, weights, 16, 2, True) if pairs is None else pairs


def _signed_bytes(sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    b = sums.builder
    if not b.target.has("dotprod"):
        return sums + _plain(inputs, weights, 8, 4, True)
    operands = (weights.regrouped(8), inputs.regrouped(8))
    return b.call(Integers, sums.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums, *operands)


def _bfloat16_pairs(sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    b = sums.builder
    operands = (each.cast("bitcast", Value, "<32 x bfloat>") for each in (inputs, weights))
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return b.call(Vector, b.vector_type, name, sums.as_floats(), *operands).bits()


def _widened_pairs(sums: Integers, inputs: Integers, weights: Integers) -> Integers:
    x, w, total = inputs.regrouped(32), weights.regrouped(32), sums.as_floats()
    for one, other in ((x & 0xFFFF0000, w & 0xFFFF0000), (x << 16, w << 16)):
        total = sums.builder.multiply_add(one.as_floats(), other.as_floats(), total)
    return total.bits()


def _x86(
    target: Target, names: tuple[str, str, str], width: int, *operands: Integers
) -> Integers | None:
    """An instruction whose halves are independent, on halves if the processor's is narrower."""
    if name := target.x86_intrinsic(*names):
        result = f"<{32 * target.lanes // width} x i{width}>"
        return operands[0].builder.call(Integers, result, name, *operands)
    if target.lanes == 4:
        return None
    narrower, half = replace(target, lanes=target.lanes // 2), operands[0].count // 2
    low, high = (
        _x86(narrower, names, width, *(each.shuffle(lanes) for each in operands))
        for lanes in (range(half), range(half, 2 * half))
    )
    return None if low is None else low.shuffle(range(2 * low.count), high)


def _plain(inputs: Integers, weights: Integers, width: int, terms: int, signed: bool) -> Integers:
    wide_inputs = inputs.regrouped(width).resized(32, signed=signed)
    products = wide_inputs * weights.regrouped(width).resized(32, signed=True)
    parts = (products.shuffle(range(term, products.count, terms)) for term in range(terms))
    return functools.reduce(operator.add, parts)


_TABLE = {
    ("int8", "vnni"): Dot(_vnni_bytes, _vnni_words),  # AVX-512 VNNI and AVX-VNNI
    # SSSE3, AVX2 and AVX-512 without VNNI
    ("int8", "pairs"): Dot(_pair_bytes, _pair_words, sum_width=16, spare_registers=3),
    ("int8", "signed"): Dot(_signed_bytes, _pair_words, spare_registers=3, flip=0x80),  # NEON
    ("bfloat16", "native"): Dot(_bfloat16_pairs, _bfloat16_pairs),  # AVX512-BF16
    ("bfloat16", "widened"): Dot(_widened_pairs, _widened_pairs, spare_registers=6),
}
