"""A program, compiled and bound to its weights and buffers: the only door to generated code."""

from __future__ import annotations

import contextlib
import copy
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.backends.base import WeightStore
from convswap.backends.cpu.codegen.compiler import compile_source
from convswap.backends.cpu.codegen.kernel import PackedKernel
from convswap.backends.cpu.codegen.memory import (
    CACHE_LINE,
    SharedArrays,
    allocate,
    blocks_of,
    new_output,
    release_outputs,
    round_up,
)
from convswap.backends.cpu.codegen.sequencer import Call, counter_words, sequencer_source
from convswap.backends.cpu.launch import launch, seconds_per_tick, waiting_functions
from convswap.backends.cpu.program import KernelCall, Place, Program
from convswap.backends.implementation import Routine, TypedRoutine
from convswap.ir.types import ValueType
from convswap.support.errors import InputError
from convswap.support.threads import usable_threads

_KERNEL_BYTES = 2**16  # about what a loaded kernel takes
# Idle workspaces, shared by all programs. A call takes one, so concurrent calls never share.
_workspaces: list[tuple[NDArray[np.uint8], int]] = []

_Stored = tuple[tuple[int, ...], torch.dtype]  # one image's shape in memory, and its element


class Profile(NamedTuple):
    """For each kernel call."""

    seconds: list[float]
    waiting: list[float]  # the part of those for which the first thread had nothing to do


class LoadedProgram:
    def __init__(self, program: Program, store: ConstantStore | None = None) -> None:
        self._arena, self._scratch_bytes = program.arena, program.scratch_bytes
        self._code = {name: kernel.compile() for name, kernel in program.kernels.items()}
        self._sequencer = compile_source(sequencer_source(program.target), program.target)
        self.constants = (store or ConstantStore()).arrays.place(program.constants)
        self._bind(program.calls, program.inputs, program.outputs)

    def resized(self, types: Sequence[ValueType], sizes: NDArray) -> LoadedProgram:
        """For one kernel that reads from its last constant the `sizes` that its `types` have."""
        (name,), twin = self._code, copy.copy(self)
        twin.constants = [*self.constants[:-1], sizes]
        places = tuple(Place(number, type_.image_bytes) for number, type_ in enumerate(types))
        twin._bind([KernelCall(name, 0, places)], types[:-1], types[-1:])
        return twin

    def _bind(
        self, calls: Sequence[KernelCall], inputs: Sequence[ValueType], outputs: Sequence[ValueType]
    ) -> None:
        self._inputs, self._outputs = (
            [(type_.stored_shape, type_.element) for type_ in types] for types in (inputs, outputs)
        )
        self._addresses = np.array([constant.ctypes.data for constant in self.constants], np.int64)
        first = self._addresses.ctypes.data
        rows = [
            [self._code[call.kernel].address, first + 8 * call.first_constant, *call.words]
            for call in calls
        ]
        self._table = np.array(rows, np.int64)
        # The words that are the same in every call of the sequencer.
        self._call = array("q", bytes(8 * Call.TENSORS))
        self._call[Call.KERNEL_CALLS] = self._table.ctypes.data
        self._call[Call.KERNEL_CALL_COUNT] = len(rows)
        self._call[Call.SCRATCH_SIZE] = self._scratch_bytes
        self._call[Call.OPENING_CALLS] = self._arena.opening_calls
        self._call[Call.OPENING_BYTES] = self._arena.opening_size

    def __call__(
        self,
        inputs: Sequence[Tensor],
        micro_batch: int = 0,
        per_thread: bool = False,
        counters: array | None = None,
    ) -> list[Tensor]:
        """Each image's clipping is added to its place in `counters`."""
        batch = self._check(inputs, self._inputs)
        if counters is not None and (counters.typecode, len(counters)) != ("q", batch):
            raise InputError(f"expected {batch} counters of 64 bits")
        outputs = self.new_outputs(batch)
        tensors = [(x.resolve_neg() if x.is_neg() else x).contiguous() for x in inputs] + outputs
        address = 0 if counters is None else counters.buffer_info()[0]
        self._launch(tensors, batch, micro_batch, per_thread, counters=address)
        return outputs

    def memory(self) -> dict[int, int]:
        """The bytes of what it keeps alive, by identity, as other programs may share them."""
        return blocks_of(self.constants) | dict.fromkeys(
            map(id, self._code.values()), _KERNEL_BYTES
        )

    def new_outputs(self, batch: int) -> list[Tensor]:
        return [new_output((batch, *shape), element) for shape, element in self._outputs]

    def profile(
        self, tensors: Sequence[Tensor], micro_batch: int = 0, per_thread: bool = False
    ) -> Profile:
        """On contiguous inputs and then the caller's own outputs."""
        batch = self._check(tensors, self._inputs + self._outputs)
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise InputError("generated kernels need contiguous buffers")
        ticks = np.zeros((2, len(self._table)), np.int64)
        self._launch(tensors, batch, micro_batch, per_thread, ticks.ctypes.data)
        # Arm's counter may run at only 24 MHz, and a small kernel can end within one tick.
        ticks[0] = ticks[0].clip(min=1)
        return Profile(*(ticks * seconds_per_tick()).tolist())  # the first thread's part of that

    def _launch(
        self,
        tensors: Sequence[Tensor],
        batch: int,
        micro_batch: int,
        per_thread: bool,
        ticks: int = 0,
        counters: int = 0,
    ) -> None:
        if batch == 0:
            return
        threads = usable_threads()
        per_thread = per_thread and batch >= threads
        most = batch // threads if per_thread else batch
        micro_batch = min(micro_batch, most) if micro_batch > 0 else most
        arena_size = self._arena.size * micro_batch
        arenas_size = round_up(arena_size * (threads if per_thread else 1), CACHE_LINE)
        workspace = _take_workspace(arenas_size + threads * self._scratch_bytes)
        call = self._call[:]
        call[Call.BATCH], call[Call.MICRO_BATCH] = batch, micro_batch
        call[Call.PER_THREAD] = per_thread
        call[Call.SLEEP], call[Call.YIELD] = waiting_functions()
        call[Call.ARENA], call[Call.ARENA_SIZE] = workspace[1], arena_size
        call[Call.SCRATCH] = workspace[1] + arenas_size
        call[Call.TICKS], call[Call.CLIPPING] = ticks, counters
        team = array("q", bytes(8 * counter_words(threads)))
        call[Call.COUNTERS] = team.buffer_info()[0]
        call.extend([tensor.data_ptr() for tensor in tensors])
        launch(self._sequencer, call.buffer_info()[0], threads)
        _workspaces.append(workspace)

    @staticmethod
    def _check(tensors: Sequence[Tensor], expected: Sequence[_Stored]) -> int:
        """The batch size, once the tensors are known to be what the kernels expect."""
        if len(tensors) != len(expected):
            raise InputError(f"expected {len(expected)} tensors, got {len(tensors)}")
        for tensor, (shape, element) in zip(tensors, expected, strict=True):
            if tensor.shape != (*tensors[0].shape[:1], *shape):
                raise InputError(f"expected images of shape {shape}, got {tuple(tensor.shape)}")
            if tensor.dtype != element or not tensor.is_cpu or tensor.layout != torch.strided:
                raise InputError(
                    f"expected dense {element} on the CPU, got {tensor.dtype} on {tensor.device}"
                )
            if tensor.numel() and not _has_memory(tensor):
                raise InputError("expected a tensor with memory of its own")
        return tensors[0].shape[0]


def _has_memory(tensor: Tensor) -> bool:
    """False for fake, traced and freed tensors."""
    try:
        return tensor.data_ptr() > tensor.itemsize * int(tensor.storage_offset())
    except RuntimeError:
        return False


def release_workspaces() -> None:
    """Give back the arenas that no call is using, and the memory of dropped results."""
    release_outputs()
    _workspaces.clear()


def _take_workspace(size: int) -> tuple[NDArray[np.uint8], int]:
    """A block of at least `size` bytes, with its address."""
    with contextlib.suppress(IndexError):
        workspace = _workspaces.pop()
        if len(workspace[0]) >= size:
            return workspace
    block = allocate(size)
    return block, block.ctypes.data


class NativeRoutine(TypedRoutine):
    """One generated kernel. It is compiled when it is first called, or as part of a program."""

    def __init__(self, packed: PackedKernel, store: ConstantStore | None = None) -> None:
        self.packed, self.types, self._store = packed, packed.kernel.tensors, store

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.packed,)

    def on_stored(self, *inputs: Tensor, counters: array | None = None) -> Tensor:
        return self.program(inputs, counters=counters)[0]

    @cached_property
    def program(self) -> LoadedProgram:
        return LoadedProgram(Program.alone(self.packed), self._store)


class ConstantStore(WeightStore):
    def __init__(self) -> None:
        self.arrays = SharedArrays()

    def place(self, routines: Mapping[int, Routine]) -> dict[int, Routine]:
        """All their weights go into one block."""
        native = {
            key: each.packed for key, each in routines.items() if isinstance(each, NativeRoutine)
        }
        arrays = iter(self.arrays.place([c for each in native.values() for c in each.constants]))
        placed = dict(routines)
        for key, each in native.items():
            constants = tuple(islice(arrays, len(each.constants)))
            placed[key] = NativeRoutine(replace(each, constants=constants), self)
        return placed

    def adopt(self, routines: Iterable[Routine]) -> None:
        for each in routines:
            if isinstance(each, NativeRoutine):
                self.arrays.adopt(each.packed.constants)
