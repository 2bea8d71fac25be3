"""A program: what runs in one native call, as plain data. The runtime loads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import MAX_TENSORS, Kernel, PackedKernel
from convswap.backends.cpu.codegen.sequencer import IN_ARENA, OPERAND_WORDS
from convswap.backends.cpu.codegen.target import Target
from convswap.ir.types import ValueType
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Place:
    """Where a kernel's tensor lives: in the caller's tensor of this number, or in the arena."""

    tensor: int
    stride: int
    block: int = 0
    offset: int = 0


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    first_constant: int
    places: tuple[Place, ...]  # of its inputs and then its output
    chunks: int = 1  # of each thread's share

    @property
    def words(self) -> list[int]:
        """Its row of the sequencer's table, after the two addresses."""
        words = [word for p in self.places for word in (p.tensor, p.block, p.offset, p.stride)]
        return [self.chunks, *words, *[0] * (MAX_TENSORS * OPERAND_WORDS - len(words))]


@dataclass(frozen=True)
class Arena:
    """Bytes for each image. The opening part is for values that only the opening calls use."""

    size: int = 0
    opening_size: int = 0
    opening_calls: int = 0


NO_ARENA = Arena()


@dataclass(frozen=True, eq=False)
class Program:
    """The caller's tensors are numbered: its inputs, then its outputs."""

    target: Target
    inputs: tuple[ValueType, ...]
    outputs: tuple[ValueType, ...]
    kernels: dict[str, Kernel]
    constants: tuple[NDArray, ...]
    calls: tuple[KernelCall, ...]
    arena: Arena

    @classmethod
    def of(
        cls,
        placed: Sequence[tuple[PackedKernel, Sequence[Place], int]],
        inputs: Sequence[ValueType],
        outputs: Sequence[ValueType],
        arena: Arena = NO_ARENA,
    ) -> Program:
        """Each kernel comes with its places and its chunks. Every tensor must fit its buffer."""
        constants: list[NDArray] = []
        calls = []
        for packed, places, chunks in placed:
            for type_, place in zip(packed.kernel.tensors, places, strict=True):
                _check_place(type_, place, [*inputs, *outputs], arena.size)
            calls.append(KernelCall(packed.kernel.name, len(constants), tuple(places), chunks))
            constants += packed.constants
        kernels = {packed.kernel.name: packed.kernel for packed, *_ in placed}
        signature = tuple(inputs), tuple(outputs)
        target = placed[0][0].kernel.target
        return cls(target, *signature, kernels, tuple(constants), tuple(calls), arena)

    @classmethod
    def alone(cls, packed: PackedKernel) -> Program:
        types = packed.kernel.tensors
        places = [Place(number, type_.image_bytes) for number, type_ in enumerate(types)]
        return cls.of([(packed, places, 1)], types[:-1], types[-1:])

    @property
    def scratch_bytes(self) -> int:
        """For each thread."""
        return max(kernel.scratch_bytes for kernel in self.kernels.values())


def _check_place(
    type_: ValueType, place: Place, tensors: Sequence[ValueType], arena_bytes: int
) -> None:
    if place.tensor == IN_ARENA:
        fits = 0 <= place.block <= arena_bytes - place.stride
    else:
        fits = place.stride == tensors[place.tensor].image_bytes
    gapless = not type_.channels_last or place.stride == type_.image_bytes
    if not (fits and gapless and 0 <= place.offset <= place.stride - type_.reach):
        raise InputError(f"a tensor of shape {type_.shape} does not fit in {place}")
