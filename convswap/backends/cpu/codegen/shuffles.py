"""Moves values among lanes: transposes of squares, picks and gathers."""

from collections.abc import Sequence

from convswap.backends.cpu.codegen.values import Flag, Integers, Pointer, Value, Vector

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
        if stage == 1:  # which saves a quarter of a kernel's time in the compiler
            vectors = [vector.settled(by_now=False) for vector in vectors]
    # The first two stages leave the middle two columns of each quad exchanged.
    return [vectors[i] for i in within_quads((0, 2, 1, 3))]


def pick(vectors: Sequence[Vector], places: Sequence[tuple[int, int]]) -> Vector:
    """Each lane from its place: one of the vectors, and a lane of that."""
    lanes, (first, *others) = len(places), sorted({number for number, _ in places})
    picked = vectors[first].shuffle([lane if number == first else 0 for number, lane in places])
    for other in others:
        sources = [lanes + lane if n == other else i for i, (n, lane) in enumerate(places)]
        picked = picked.shuffle(sources, vectors[other])
    return picked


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
