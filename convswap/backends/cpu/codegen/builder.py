"""Writes one function of LLVM IR from Python that reads like the loops it emits.

`for i in b.range(n)` is a loop in the generated code; Python's own `for` unrolls. The IR is
written as text, which is several times quicker than building it from `llvmlite.ir` objects.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from convswap.backends.cpu.codegen.compiler import ENTRY_POINT
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import (
    Flag,
    Index,
    Int,
    Integers,
    Pointer,
    V,
    Value,
    Vector,
    float_literal,
    index_name,
)

T = TypeVar("T")


class Variable(Generic[V]):
    """A value that changes inside loops or branches. It ends up in a register."""

    def __init__(self, builder: Builder, initial: V) -> None:
        self._builder, self._like = builder, initial
        self._slot = builder.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> V:
        return _renamed(self._like, self._builder.assign(f"load {self._like.type}, {self._slot}"))

    @value.setter
    def value(self, value: V) -> None:
        self._builder.do(f"store {value}, {self._slot}")


class Builder:
    def __init__(self, target: Target, parameters: Sequence[str]) -> None:
        self.target, self.lanes = target, target.lanes
        self.vector_type, self.mask_type = f"<{self.lanes} x float>", f"<{self.lanes} x i1>"
        self._parameters = parameters
        self._numbers = itertools.count()
        self._globals: dict[str, str] = {}
        self._stack: list[str] = []
        self._body: list[str] = []

    def source(self) -> str:
        parameters = ", ".join(f"{type_} %p{i}" for i, type_ in enumerate(self._parameters))
        width = 32 * self.lanes
        attributes = f'nounwind "no-builtins" "prefer-vector-width"="{width}"'
        header = f"define void @{ENTRY_POINT}({parameters}) {attributes} {{"
        lines = [*self._globals.values(), header, *self._stack, *self._body, "ret void", "}"]
        return "\n".join(lines)

    # Instructions

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._body.append(f"{name} = {instruction}")
        return name

    def emit(self, kind: type[V], type_: str, instruction: str) -> V:
        return kind(self, type_, self.assign(instruction))

    def call(self, kind: type[V], type_: str, callee: str | Pointer, *arguments: Value | str) -> V:
        """Call an LLVM intrinsic by name, or any function by address."""
        if isinstance(callee, str):
            types = (a.split()[0] if isinstance(a, str) else a.type for a in arguments)
            self._globals[callee] = f"declare {type_} @{callee}({', '.join(types)})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {type_} {name}({', '.join(map(str, arguments))})"
        if type_ != "void":
            return self.emit(kind, type_, instruction)
        self.do(instruction)
        return kind(self, type_, "")

    def in_step(self, compute: Callable[[T], V], items: Iterable[T]) -> list[V]:
        """`compute` of each item, taking turns instruction by instruction. It must not branch.

        A processor looks too little ahead to overlap long chains that follow each other.
        """
        body, chains, results = self._body, [], []
        for item in items:
            self._body = []
            results.append(compute(item))
            chains.append(self._body)
        self._body = body
        body += filter(None, itertools.chain(*itertools.zip_longest(*chains)))
        return results

    # Values

    def int_parameter(self, position: int) -> Int:
        return Int(self, "i64", f"%p{position}")

    def pointer_parameter(self, position: int, element: str) -> Pointer:
        return Pointer(self, f"%p{position}", element)

    def integer(self, index: Index) -> Int:
        return Int(self, "i64", index_name(index))

    def splat(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        return Vector(self, self.vector_type, f"splat (float {float_literal(value)})")

    def zeros(self, width: int = 32) -> Integers:
        """A whole register of integers."""
        return Integers(self, f"<{32 * self.lanes // width} x i{width}>", "zeroinitializer")

    def steps(self, step: int) -> Integers:
        """Each lane's number times `step`."""
        items = ", ".join(f"i32 {lane * step}" for lane in range(self.lanes))
        return Integers(self, self.zeros().type, f"<{items}>")

    def spread(self, kind: type[V], scalar: Value) -> V:
        """`scalar` in every lane."""
        type_ = f"<{self.lanes} x {scalar.type}>"
        first = self.emit(kind, type_, f"insertelement {type_} poison, {scalar}, i32 0")
        zeros = f"<{self.lanes} x i32> zeroinitializer"
        return self.emit(kind, type_, f"shufflevector {first}, {type_} poison, {zeros}")

    def stack(self, element: str, count: int = 1) -> Pointer:
        name = f"%v{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {element}, i32 {count}")
        return Pointer(self, name, element)

    def variable(self, initial: V) -> Variable[V]:
        return Variable(self, initial)

    def table(self, numbers: Sequence[int]) -> Pointer:
        name = f"@table{next(self._numbers)}"
        items = ", ".join(f"i64 {number}" for number in numbers)
        self._globals[name] = f"{name} = private constant [{len(numbers)} x i64] [{items}]"
        return Pointer(self, name, "i64")

    def select(self, flag: Flag, chosen: V, otherwise: V) -> V:
        return _renamed(chosen, self.assign(f"select {flag}, {chosen}, {otherwise}"))

    def min(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.call(Int, "i64", "llvm.smin.i64", self.integer(a), self.integer(b))

    def max(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.call(Int, "i64", "llvm.smax.i64", self.integer(a), self.integer(b))

    def multiply_add(self, a: Vector, b: Vector, addend: Vector) -> Vector:
        return self.call(Vector, self.vector_type, f"llvm.fmuladd.v{self.lanes}f32", a, b, addend)

    def mask(self, start: Index, stop: Index, step: int = 1) -> Flag | None:
        """The lanes with `start <= lane * step < stop`; None if known to be all of them."""
        bounds = []
        if isinstance(start, Int) or start > 0:
            bounds.append(("sge", start))
        if isinstance(stop, Int) or stop <= (self.lanes - 1) * step:
            bounds.append(("slt", stop))
        mask = None
        for predicate, bound in bounds:
            limit = self.spread(Value, self.integer(bound).cast("trunc", Value, "i32"))
            instruction = f"icmp {predicate} {self.steps(step)}, {limit.name}"
            side = self.emit(Flag, self.mask_type, instruction)
            mask = side if mask is None else mask & side
        return mask

    def tail_mask(self, count: int, first: Index) -> Flag | None:
        """The lanes that exist in the vector from `first` on, of a row of `count` elements."""
        return self.mask(0, count - first) if count % self.lanes else None

    # Control flow

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Int]:
        if stop is None:
            start, stop = 0, start
        known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if known and start + step >= stop:  # at most once, which needs no loop
            if start < stop:
                yield self.integer(start)
            return
        counter = self.variable(self.integer(start))
        with self.when(self.integer(start) < stop):
            body = self.label()
            current = counter.value
            yield current
            counter.value = following = current + step
            self.repeat(body, following < stop)

    def pieces(self, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """Cover `count` items as (first, length): a loop of whole pieces, then a shorter one."""
        whole = count - count % size
        for first in self.range(0, whole, size):
            yield first, size
        if whole < count:
            yield whole, count - whole

    def label(self) -> str:
        """Start a block that `repeat` can go back to."""
        name = f"b{next(self._numbers)}"
        self._body += [f"br label %{name}", f"{name}:"]
        return name

    def repeat(self, label: str, condition: Flag) -> None:
        after = f"b{next(self._numbers)}"
        self._body += [f"br {condition}, label %{label}, label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Flag], None]]:
        """Repeat the block. It is given a function that leaves the loop if a condition holds."""
        start, after = self.label(), f"b{next(self._numbers)}"
        yield lambda condition: self.repeat(after, condition)
        self._body += [f"br label %{start}", f"{after}:"]

    @contextlib.contextmanager
    def when(self, condition: Flag | bool, *, rarely: bool = False) -> Iterator[None]:
        """Run the block only if `condition`, which may be known to hold.

        One that runs `rarely` is laid out of the way, and takes no registers from the rest.
        """
        if condition is True:
            yield
            return
        inside, after = f"b{next(self._numbers)}", f"b{next(self._numbers)}"
        test = "i1 false" if condition is False else condition
        odds = ', !prof !{!"branch_weights", i32 1, i32 2000}' * rarely
        self._body += [f"br {test}, label %{inside}, label %{after}{odds}", f"{inside}:"]
        yield
        self._body += [f"br label %{after}", f"{after}:"]

    def either(self, condition: Flag | bool) -> Iterator[bool]:
        """Both sides of a branch: yields True inside one and False inside the other."""
        if isinstance(condition, bool):
            yield condition
            return
        yes, no, after = (f"b{next(self._numbers)}" for _ in range(3))
        self.do(f"br {condition}, label %{yes}, label %{no}")
        for side, name in ((True, yes), (False, no)):
            self.do(f"{name}:")
            yield side
            self.do(f"br label %{after}")
        self.do(f"{after}:")


def _renamed(value: V, name: str) -> V:
    twin = copy.copy(value)
    twin.name = name
    return twin
