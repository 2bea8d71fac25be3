"""Typed values of generated code. Python's operators on them emit LLVM instructions."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

if TYPE_CHECKING:
    from convswap.backends.cpu.codegen.builder import Builder

# Known while generating, or only at run time. Arithmetic on known numbers emits nothing.
Index: TypeAlias = "int | Int"
V = TypeVar("V", bound="Value")

# Adding this to a small float leaves the nearest integer in the low bits of the sum.
ROUNDER = 1.5 * 2**23
_SQRT_HALF_BITS = 0x3F3504F3
# A minimax fit of exp, to 1e-7 of its value, within log(2) / 2 of 0.
_EXP_TERMS = (1.0, 0.999999704, 0.499991427, 0.166676439, 0.0418988527, 0.00829014429)
# erfc(z) = P(z) ** -16 to 3e-7 for z >= 0: Abramowitz and Stegun, 7.1.28.
_ERFC_TERMS = (
    1.0,
    0.0705230784,
    0.0422820123,
    0.0092705272,
    0.0001520143,
    0.0002765672,
    4.30638e-5,
)


class Value:
    def __init__(self, builder: Builder, type_: str, name: str) -> None:
        self.builder, self.type, self.name = builder, type_, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python; use Builder.when")

    def cast(self, operation: str, kind: type[V], type_: str) -> V:
        return self.builder.emit(kind, type_, f"{operation} {self} to {type_}")


class Lanes(Value):
    """A value whose type is `<count x element>`."""

    @property
    def count(self) -> int:
        return int(self.type[1:].partition(" ")[0])

    def shuffle(self, lanes: Sequence[int], other: Self | None = None) -> Self:
        """Pick lanes from `self` followed by `other`."""
        picks = ", ".join(f"i32 {lane}" for lane in lanes)
        second = self if other is None else other
        instruction = f"shufflevector {self}, {second}, <{len(lanes)} x i32> <{picks}>"
        type_ = f"<{len(lanes)} {self.type.partition(' ')[2]}"
        return self.builder.emit(type(self), type_, instruction)

    def settled(self, *, by_now: bool = True) -> Self:
        """The same register, into which LLVM cannot look. Unless `by_now`, it may move or drop it.

        LLVM would regroup unrolled sums and run out of registers, or search long among shuffles.
        """
        if self.builder.target.x86_intrinsic("", "", "") is None:  # no register is this wide
            return self
        effect, purity = ("sideeffect", "") if by_now else ("", "nounwind willreturn memory(none)")
        instruction = f'call {self.type} asm {effect} "", "=v,0"({self}) {purity}'
        return self.builder.emit(type(self), self.type, instruction)


class Flag(Lanes):
    """One truth value, or one per lane."""

    def __and__(self, other: Flag) -> Flag:
        return self.builder.emit(Flag, self.type, f"and {self}, {other.name}")

    def __or__(self, other: Flag) -> Flag:
        return self.builder.emit(Flag, self.type, f"or {self}, {other.name}")

    def any(self) -> Flag:
        """Whether it holds in some lane."""
        return self.builder.call(Flag, "i1", f"llvm.vector.reduce.or.v{self.count}i1", self)


def _comparison(predicate: str) -> Callable[[Int, Index], Flag]:
    def compare(left: Int, right: Index) -> Flag:
        return left.builder.emit(Flag, "i1", f"icmp {predicate} {left}, {index_name(right)}")

    return compare


class Int(Value):
    """A 64-bit integer. Division and remainder are for operands that are not negative."""

    def _apply(self, operation: str, left: Index, right: Index) -> Int:
        instruction = f"{operation} i64 {index_name(left)}, {index_name(right)}"
        return self.builder.emit(Int, "i64", instruction)

    def __add__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("add nsw", self, other)

    def __mul__(self, other: Index) -> Int:
        return self if other == 1 else self._apply("mul nsw", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("sub nsw", self, other)

    def __rsub__(self, other: Index) -> Int:
        return self._apply("sub nsw", other, self)

    def __neg__(self) -> Int:
        return 0 - self

    def __floordiv__(self, other: Index) -> Int:
        return self if other == 1 else self._apply("udiv", self, other)

    def __rfloordiv__(self, other: Index) -> Int:
        return self._apply("udiv", other, self)

    def __mod__(self, other: Index) -> Int:
        return self._apply("urem", self, other)

    __lt__ = _comparison("slt")
    __le__ = _comparison("sle")
    __gt__ = _comparison("sgt")
    __ge__ = _comparison("sge")
    equals = _comparison("eq")
    within = _comparison("ult")  # whether `0 <= self < stop`

    def split(self, size: int) -> tuple[Int, Index]:
        """`divmod`, with a known remainder where `size` is 1."""
        return (self, 0) if size == 1 else (self // size, self % size)

    def pointer(self, element: str = "float") -> Pointer:
        return Pointer(self.builder, self.builder.assign(f"inttoptr {self} to ptr"), element)


class Vector(Lanes):
    """A register of float32 lanes. A product followed by a sum may be fused."""

    def _apply(self, operation: str, left: Vector | float, right: Vector | float) -> Vector:
        a, b = self.builder.splat(left), self.builder.splat(right)
        return self.builder.emit(Vector, self.type, f"{operation} contract {a}, {b.name}")

    def __add__(self, other: Vector | float) -> Vector:
        return self._apply("fadd", self, other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self if other == 1 else self._apply("fmul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Vector | float) -> Vector:
        return self._apply("fsub", self, other)

    def __rsub__(self, other: float) -> Vector:
        return self._apply("fsub", other, self)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._apply("fdiv", self, other)

    def __rtruediv__(self, other: float) -> Vector:
        return self._apply("fdiv", other, self)

    def __neg__(self) -> Vector:
        return self.builder.emit(Vector, self.type, f"fneg {self}")

    def compare(self, predicate: str, other: Vector | float) -> Flag:
        instruction = f"fcmp {predicate} {self}, {self.builder.splat(other).name}"
        return self.builder.emit(Flag, self.builder.mask_type, instruction)

    def at_least(self, low: Vector | float) -> Vector:
        """The maximum, keeping a NaN in `self` as torch does."""
        return self.builder.select(self.compare("olt", low), self.builder.splat(low), self)

    def at_least_number(self, low: float) -> Vector:
        """The maximum, with `low` in place of NaN."""
        return self.builder.select(self.compare("ogt", low), self, self.builder.splat(low))

    def at_most(self, high: Vector | float) -> Vector:
        return self.builder.select(self.compare("ogt", high), self.builder.splat(high), self)

    def exp(self) -> Vector:
        """2**n * exp(x - n*log(2)), which saturates to exactly 0 and infinity."""
        x = self.at_least(-88.0).at_most(89.0)
        rounded = x * math.log2(math.e) + (ROUNDER + 127)
        remainder = x - (rounded - (ROUNDER + 127)) * math.log(2)
        power = (rounded.bits() << 23).as_floats()
        return power * remainder.polynomial(_EXP_TERMS)

    def expm1(self) -> Vector:
        series = self * self.polynomial([1 / math.factorial(n) for n in range(1, 8)])
        return self.builder.select(abs(self).compare("olt", 0.35), series, self.exp() - 1.0)

    def log(self) -> Vector:
        """n*log(2) + log(m), with m between sqrt(0.5) and sqrt(2)."""
        b = self.builder
        exponent = (self.bits() - _SQRT_HALF_BITS) >> 23
        mantissa = (self.bits() - (exponent << 23)).as_floats()
        ratio = (mantissa - 1.0) / (mantissa + 1.0)
        series = ratio * (ratio * ratio).polynomial([2 / n for n in (1, 3, 5, 7, 9)])
        ordinary = self.compare("ogt", 0.0) & self.compare("olt", math.inf)
        special = b.select(self.compare("oeq", 0.0), b.splat(-math.inf), self.sqrt())
        return b.select(ordinary, exponent.to_floats() * math.log(2) + series, special)

    def log1p(self) -> Vector:
        rounded = self + 1.0
        return rounded.log() + (self - (rounded - 1.0)) / rounded

    def sqrt(self) -> Vector:
        return self.builder.call(Vector, self.type, f"llvm.sqrt.v{self.builder.lanes}f32", self)

    def __abs__(self) -> Vector:
        return self.builder.call(Vector, self.type, f"llvm.fabs.v{self.builder.lanes}f32", self)

    def maximum(self, other: Vector) -> Vector:
        """NaN if either is."""
        return self.builder.select(other.compare("uno", other), other, self.at_least(other))

    def minimum(self, other: Vector) -> Vector:
        return self.builder.select(other.compare("uno", other), other, self.at_most(other))

    def normal_cdf(self) -> Vector:
        power = abs(self).polynomial([term / 2 ** (n / 2) for n, term in enumerate(_ERFC_TERMS)])
        for _ in range(4):
            power *= power
        tail = 0.5 / power
        return self.builder.select(self.compare("olt", 0.0), tail, 1.0 - tail)

    def polynomial(self, terms: Sequence[float]) -> Vector:
        total = self.builder.splat(terms[-1])
        for term in reversed(terms[:-1]):
            total = total * self + term
        return total

    def bits(self) -> Integers:
        return self.cast("bitcast", Integers, f"<{self.count} x i32>")

    def sum_lanes(self) -> Vector:
        """The sum of the lanes, in every lane."""
        return self.across_lanes(Vector.__add__)

    def across_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        total, lanes = self, range(self.builder.lanes)
        for level in range(self.builder.lanes.bit_length() - 1):
            total = combine(total, total.shuffle([lane ^ 1 << level for lane in lanes]))
        return total


def _lanewise(operation: str) -> Callable[[Integers, Integers | int], Integers]:
    def apply(left: Integers, right: Integers | int) -> Integers:
        instruction = f"{operation} {left}, {left.filled(right).name}"
        return left.builder.emit(Integers, left.type, instruction)

    return apply


class Integers(Lanes):
    """A vector of integers, of any length and width. Arithmetic wraps around."""

    __add__ = _lanewise("add")
    __sub__ = _lanewise("sub")
    __mul__ = _lanewise("mul")
    __and__ = _lanewise("and")
    __or__ = _lanewise("or")
    __xor__ = _lanewise("xor")
    __lshift__ = _lanewise("shl")
    __rshift__ = _lanewise("ashr")  # keeps the sign

    @property
    def width(self) -> int:
        """In bits."""
        return int(self.type[:-1].rpartition("i")[2])

    def filled(self, number: Integers | int) -> Integers:
        """`number` in every lane of a vector like this one."""
        if isinstance(number, Integers):
            return number
        signed = (number + 2 ** (self.width - 1)) % 2**self.width - 2 ** (self.width - 1)
        return Integers(self.builder, self.type, f"splat (i{self.width} {signed})")

    def nonzero(self) -> Flag:
        return self.builder.emit(Flag, f"<{self.count} x i1>", f"icmp ne {self}, zeroinitializer")

    def intrinsic(self, name: str, other: Integers | int) -> Integers:
        """One of LLVM's on two vectors, such as `umax` or `sadd.sat`."""
        name = f"llvm.{name}.v{self.count}i{self.width}"
        return self.builder.call(Integers, self.type, name, self, self.filled(other))

    def resized(self, width: int, *, signed: bool = False) -> Integers:
        """Each lane extended, or cut to its low bits."""
        if width == self.width:
            return self
        operation = "trunc" if width < self.width else "sext" if signed else "zext"
        return self.cast(operation, Integers, f"<{self.count} x i{width}>")

    def regrouped(self, width: int) -> Integers:
        """The same bits, as lanes of another width."""
        return self.cast("bitcast", Integers, f"<{self.count * self.width // width} x i{width}>")

    def as_floats(self) -> Vector:
        """The same bits."""
        return self.cast("bitcast", Vector, self.builder.vector_type)

    def to_floats(self) -> Vector:
        """The same signed numbers."""
        return self.cast("sitofp", Vector, self.builder.vector_type)


class Pointer(Value):
    """An address of `element`s. Vector accesses assume no more than 4-byte alignment."""

    def __init__(self, builder: Builder, name: str, element: str) -> None:
        super().__init__(builder, "ptr", name)
        self.element = element

    def __add__(self, count: Index) -> Pointer:
        if count == 0:
            return self
        instruction = f"getelementptr {self.element}, {self}, i64 {index_name(count)}"
        return Pointer(self.builder, self.builder.assign(instruction), self.element)

    def of(self, element: str) -> Pointer:
        return Pointer(self.builder, self.name, element)

    def as_integer(self) -> Int:
        return self.cast("ptrtoint", Int, "i64")

    def equals(self, other: Pointer) -> Flag:
        return self.builder.emit(Flag, "i1", f"icmp eq {self}, {other.name}")

    def __getitem__(self, position: Index) -> Int:
        """An element of an integer table. 16-bit tables are unsigned."""
        instruction = f"load {self.element}, {self + position}, align 2"
        loaded = self.builder.emit(Int, self.element, instruction)
        if self.element == "i64":
            return loaded
        return loaded.cast("zext" if self.element == "i16" else "sext", Int, "i64")

    def __setitem__(self, position: Index, value: Index) -> None:
        self.builder.do(f"store i64 {index_name(value)}, {self + position}")

    def load_atomic(self) -> Int:
        return self.builder.emit(Int, "i64", f"load atomic i64, {self} acquire, align 8")

    def add_atomic(self, amount: Index) -> None:
        self.builder.assign(f"atomicrmw add {self}, i64 {index_name(amount)} acq_rel")

    def compare_exchange(self, expected: Int, new: Int) -> Flag:
        """Whether the word held `expected`, and so now holds `new`."""
        pair = self.builder.assign(f"cmpxchg {self}, {expected}, {new} acq_rel acquire")
        return self.builder.emit(Flag, "i1", f"extractvalue {{i64, i1}} {pair}, 1")

    def broadcast(self) -> Vector:
        """One float in every lane."""
        b = self.builder
        return b.spread(Vector, b.emit(Value, "float", f"load float, {self}"))

    def load(self, mask: Flag | None = None, otherwise: Vector | float = 0.0) -> Vector:
        """A vector. Lanes outside `mask` are not read and take `otherwise`."""
        b = self.builder
        if mask is None:
            return b.emit(Vector, b.vector_type, f"load {b.vector_type}, {self}, align 4")
        name = f"llvm.masked.load.v{b.lanes}f32.p0"
        return b.call(Vector, b.vector_type, name, self, "i32 4", mask, b.splat(otherwise))

    def store(self, vector: Vector, mask: Flag | None = None) -> None:
        b = self.builder
        name = f"llvm.masked.store.v{b.lanes}f32.p0"
        if mask is None:
            b.do(f"store {vector}, {self}, align 4")
        elif b.target.has("avx512f"):
            b.call(Value, "void", name, vector, self, "i32 4", mask)
        else:  # masked stores are slow here, and most masks are full
            for full in b.either(b.call(Flag, "i1", f"llvm.vector.reduce.and.v{b.lanes}i1", mask)):
                if full:
                    self.store(vector)
                else:
                    b.call(Value, "void", name, vector, self, "i32 4", mask)

    def load_integers(self, count: int, width: int, *, afresh: bool = False) -> Integers:
        """`afresh` keeps the compiler from holding an earlier load of it in a register."""
        type_, load = f"<{count} x i{width}>", "load volatile" if afresh else "load"
        return self.builder.emit(Integers, type_, f"{load} {type_}, {self}, align 1")

    def store_integers(self, integers: Integers) -> None:
        self.builder.do(f"store {integers}, {self}, align 1")

    def broadcast_word(self) -> Integers:
        """Four bytes in every lane."""
        b = self.builder
        return b.spread(Integers, b.emit(Value, "i32", f"load i32, {self}, align 1"))

    def prefetch(self, *, write: bool = False, level: int = 1) -> None:
        """A hint, harmless at any address."""
        hints = (f"i32 {int(write)}", f"i32 {4 - level}", "i32 1")
        self.builder.call(Value, "void", "llvm.prefetch.p0", self, *hints)


def index_name(index: Index) -> str:
    return index.name if isinstance(index, Int) else str(int(index))


def float_literal(number: float) -> str:
    """LLVM spells a float32 as the bits of the equal double."""
    if abs(number) > 3.4028234663852886e38:
        number = float("inf") * number
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", rounded).hex()
