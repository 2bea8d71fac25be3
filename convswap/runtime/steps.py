"""One layer or operation as a call of its own, outside any region."""

from __future__ import annotations

from array import array
from functools import cached_property

from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import host_target
from convswap.ir.plan import Choice, Tiling
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.kernels import registry
from convswap.kernels.base import Built, Implementation, LibraryCall, Step
from convswap.lowering.layers import build_choice
from convswap.lowering.program import Program
from convswap.runtime.constants import ConstantStore
from convswap.runtime.loading import LoadedProgram


class NativeStep:
    """Takes and gives ordinary float maps, whichever types the kernel has."""

    def __init__(self, packed: PackedKernel, store: ConstantStore | None = None) -> None:
        self.kernel, self.constants, self._store = packed.kernel, packed.constants, store

    def __call__(self, *inputs: Tensor) -> Tensor:
        stored = [*map(ValueType.encode, self.kernel.inputs, inputs)]
        return self.kernel.output.decode(self.program(stored)[0])

    @cached_property
    def program(self) -> LoadedProgram:
        return LoadedProgram(Program.alone(PackedKernel(self.kernel, self.constants)), self._store)


class LibraryStep:
    """A `LibraryCall`, loaded. It too takes and gives ordinary float maps."""

    def __init__(self, call: LibraryCall) -> None:
        self.types, self._sums = (*call.inputs, call.after.kernel.output), call.sums
        self._before = call.before and LoadedProgram(Program.alone(call.before))
        self._after = LoadedProgram(Program.alone(call.after))

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.types[-1].decode(self.on_stored(*map(ValueType.encode, self.types, inputs)))

    def on_stored(self, x: Tensor, *residual: Tensor, counters: array | None = None) -> Tensor:
        if self._before:
            (x,) = self._before([x], counters=counters)
        return self._after([self._sums(x), *residual], counters=counters)[0]


def as_step(built: Built) -> Step:
    if isinstance(built, LibraryCall):
        return LibraryStep(built)
    return NativeStep(built) if isinstance(built, PackedKernel) else built


def build_step(
    implementation: Implementation,
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    tiling: Tiling,
) -> Step:
    return as_step(registry.build(implementation, spec, weight, bias, tiling))


def step_for(choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> Step:
    return as_step(build_choice(choice, spec, weight, bias, host_target()))
