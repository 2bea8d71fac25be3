"""Kernels bound to their weights and buffers: the only door to generated code."""

from __future__ import annotations

import array
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.codegen.kernel import ImageShape, Kernel
from convswap.codegen.memory import CACHE_LINE, advise_huge_pages, allocate, gather, round_up
from convswap.runtime.launch import launch, yield_address
from convswap.runtime.sequencer import (
    IN_ARENA,
    OPERAND_WORDS,
    STEP_WORDS,
    Call,
    seconds_per_tick,
    sequencer,
)
from convswap.support.errors import InputError

_CPU = torch.device("cpu")
# Allocators keep and reuse smaller blocks.
_FRESHLY_MAPPED_BYTES = 32 * 2**20
# Idle workspaces, shared by all programs. A call takes one, so concurrent calls never share.
_workspaces: list[tuple[NDArray[np.uint8], int]] = []


def image_bytes(shape: ImageShape) -> int:
    return 4 * math.prod(shape)


@dataclass(frozen=True)
class Place:
    """Where a kernel's tensor lives: in the caller's tensor of this number, or in the arena."""

    tensor: int
    stride: int
    block: int = 0
    offset: int = 0


@dataclass(frozen=True, eq=False)
class NativeStep:
    """A kernel with its packed weights. It can be called alone or become part of a `Program`."""

    kernel: Kernel
    constants: tuple[NDArray, ...] = ()

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.alone(inputs)[0]

    @cached_property
    def alone(self) -> Program:
        shapes = [*self.kernel.input_shapes, self.kernel.output_shape]
        places = [Place(number, image_bytes(shape)) for number, shape in enumerate(shapes)]
        return Program([(self, places)], shapes[:-1], shapes[-1:])


class Program:
    """Steps that run in order as one native call."""

    def __init__(
        self,
        steps: Sequence[tuple[NativeStep, Sequence[Place]]],
        input_shapes: Sequence[ImageShape],
        output_shapes: Sequence[ImageShape],
        arena_bytes: int = 0,
    ) -> None:
        self.input_shapes, self.output_shapes = list(input_shapes), list(output_shapes)
        self.arena_bytes = arena_bytes  # for each image of a pass
        self._scratch_bytes = max(step.kernel.scratch_bytes for step, _ in steps)
        self._code = [step.kernel.compile() for step, _ in steps]
        self._sequencer = sequencer()
        self.constants = gather([constant for step, _ in steps for constant in step.constants])
        self._addresses = np.array([constant.ctypes.data for constant in self.constants], np.int64)
        self._table = np.zeros((len(steps), STEP_WORDS), np.int64)
        addresses = self._addresses.ctypes.data
        for row, code, (step, places) in zip(self._table, self._code, steps, strict=True):
            self._check_places(step.kernel, places)
            operands = [(p.tensor, p.block, p.offset, p.stride) for p in places]
            row[: 2 + OPERAND_WORDS * len(places)] = [code.address, addresses, *sum(operands, ())]
            addresses += 8 * len(step.constants)
        self._table_address = self._table.ctypes.data

    def __call__(
        self, inputs: Sequence[Tensor], images_per_pass: int = 0, pass_per_thread: bool = False
    ) -> list[Tensor]:
        batch = self._check(inputs, self.input_shapes)
        outputs = self.new_outputs(batch)
        tensors = [(x.resolve_neg() if x.is_neg() else x).contiguous() for x in inputs] + outputs
        self._launch(tensors, batch, images_per_pass, pass_per_thread)
        return outputs

    def new_outputs(self, batch: int) -> list[Tensor]:
        outputs = [
            torch.empty(batch, *shape, dtype=torch.float32, device=_CPU)
            for shape in self.output_shapes
        ]
        for output in outputs:
            if output.nbytes >= _FRESHLY_MAPPED_BYTES:
                advise_huge_pages(output.data_ptr(), output.nbytes)
        return outputs

    def profile(
        self, tensors: Sequence[Tensor], images_per_pass: int = 0, pass_per_thread: bool = False
    ) -> list[float]:
        """Each step's seconds, running on contiguous inputs and then the caller's own outputs."""
        batch = self._check(tensors, self.input_shapes + self.output_shapes)
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise InputError("generated kernels need contiguous buffers")
        ticks = np.zeros(len(self._table), np.int64)
        self._launch(tensors, batch, images_per_pass, pass_per_thread, ticks.ctypes.data)
        return (ticks * seconds_per_tick()).tolist()

    def _launch(
        self,
        tensors: Sequence[Tensor],
        batch: int,
        images_per_pass: int,
        pass_per_thread: bool,
        ticks: int = 0,
    ) -> None:
        if batch == 0:
            return
        threads = torch.get_num_threads()
        pass_per_thread = pass_per_thread and batch >= threads
        most = batch // threads if pass_per_thread else batch
        images_per_pass = min(images_per_pass, most) if images_per_pass > 0 else most
        arena_size = self.arena_bytes * images_per_pass
        arenas_size = round_up(arena_size * (threads if pass_per_thread else 1), CACHE_LINE)
        workspace = _take_workspace(arenas_size + threads * self._scratch_bytes)
        call = array.array("q", bytes(8 * Call.TENSORS))
        call[Call.STEPS], call[Call.STEP_COUNT] = self._table_address, len(self._table)
        call[Call.BATCH], call[Call.IMAGES_PER_PASS] = batch, images_per_pass
        call[Call.PASS_PER_THREAD], call[Call.YIELD] = pass_per_thread, yield_address()
        call[Call.ARENA], call[Call.ARENA_SIZE] = workspace[1], arena_size
        call[Call.SCRATCH] = workspace[1] + arenas_size
        call[Call.SCRATCH_SIZE] = self._scratch_bytes
        call[Call.TICKS] = ticks
        call.extend([tensor.data_ptr() for tensor in tensors])
        launch(self._sequencer, call.buffer_info()[0], threads)
        _workspaces.append(workspace)

    def _check_places(self, kernel: Kernel, places: Sequence[Place]) -> None:
        tensors = self.input_shapes + self.output_shapes
        for shape, place in zip([*kernel.input_shapes, kernel.output_shape], places, strict=True):
            if place.tensor == IN_ARENA:
                fits = 0 <= place.block <= self.arena_bytes - place.stride
            else:
                fits = place.stride == image_bytes(tensors[place.tensor])
            if not (fits and 0 <= place.offset <= place.stride - image_bytes(shape)):
                raise InputError(f"a tensor of shape {shape} does not fit in {place}")

    @staticmethod
    def _check(tensors: Sequence[Tensor], shapes: Sequence[ImageShape]) -> int:
        """The batch size, once the tensors are known to be what the kernels expect."""
        if len(tensors) != len(shapes):
            raise InputError(f"expected {len(shapes)} tensors, got {len(tensors)}")
        for tensor, shape in zip(tensors, shapes, strict=True):
            if tensor.shape != (*tensors[0].shape[:1], *shape):
                raise InputError(f"expected images of shape {shape}, got {tuple(tensor.shape)}")
            if tensor.dtype != torch.float32 or not tensor.is_cpu or tensor.layout != torch.strided:
                raise InputError(
                    f"expected dense float32 on the CPU, got {tensor.dtype} on {tensor.device}"
                )
            if tensor.numel() and not _has_memory(tensor):
                raise InputError("expected a tensor with memory of its own")
        return tensors[0].shape[0]


def _has_memory(tensor: Tensor) -> bool:
    """False for fake, traced and freed tensors."""
    try:
        return tensor.data_ptr() > 4 * int(tensor.storage_offset())
    except RuntimeError:
        return False


def release_workspaces() -> None:
    """Give back the arenas that no call is using."""
    _workspaces.clear()


def _take_workspace(size: int) -> tuple[NDArray[np.uint8], int]:
    """A block of at least `size` bytes, with its address."""
    with contextlib.suppress(IndexError):
        workspace = _workspaces.pop()
        if len(workspace[0]) >= size:
            return workspace
    block = allocate(size)
    return block, block.ctypes.data
