"""Fills a vector's lanes from places that are not side by side."""

from __future__ import annotations

from collections.abc import Sequence

from convswap.codegen.builder import Builder
from convswap.codegen.values import Flag, Integers, Pointer, Value, Vector


def pick(vectors: Sequence[Vector], places: Sequence[tuple[int, int]]) -> Vector:
    """Each lane from its place: one of the vectors, and a lane of that."""
    lanes, (first, *others) = len(places), sorted({number for number, _ in places})
    picked = vectors[first].shuffle([lane if number == first else 0 for number, lane in places])
    for other in others:
        sources = [lanes + lane if n == other else i for i, (n, lane) in enumerate(places)]
        picked = picked.shuffle(sources, vectors[other])
    return picked


def steps(b: Builder, step: int) -> Integers:
    items = ", ".join(f"i32 {lane * step}" for lane in range(b.lanes))
    return Integers(b, b.zeros().type, f"<{items}>")


def gather(
    source: Pointer, offsets: Integers, mask: Flag | None = None, otherwise: Vector | float = 0.0
) -> Vector:
    b = source.builder
    addresses = b.emit(Value, f"<{b.lanes} x ptr>", f"getelementptr float, {source}, {offsets}")
    lanes = Flag(b, b.mask_type, "splat (i1 true)") if mask is None else mask
    name = f"llvm.masked.gather.v{b.lanes}f32.v{b.lanes}p0"
    return b.call(Vector, b.vector_type, name, addresses, "i32 4", lanes, b.splat(otherwise))


def gather_nearby(source: Pointer, offsets: Integers, mask: Flag | None) -> Vector:
    """For offsets inside the one vector at `source`, of which `mask` says what exists."""
    b = source.builder
    if b.lanes == 16 and b.target.has("avx512f"):
        name = "llvm.x86.avx512.permvar.sf.512"
    elif b.lanes == 8 and b.target.has("avx2"):
        name = "llvm.x86.avx2.permps"
    else:
        return gather(source, offsets)
    return b.call(Vector, b.vector_type, name, source.load(mask), offsets)
