"""Runs a region on whatever it is called with, or says that the original has to."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.codegen.kernel import PackedKernel, compiling_ahead
from convswap.codegen.target import host_target
from convswap.ir.plan import RegionPlan
from convswap.ir.spec import Shape, shape_of
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.layers import PLAIN_TORCH, build_planned, still_quantized
from convswap.ops.region import Region
from convswap.runtime.executable import Executable, Schedule
from convswap.runtime.launch import fork_safe_torch
from convswap.support.errors import InputError

# Each image size has its own kernels and packed weights, so only a few unplanned ones are kept.
UNPLANNED_SIZES = 3
# Building costs about as much as this many calls, so a size must recur before it displaces another.
_CALLS_TO_DISPLACE = 64
_REMEMBERED_MISSES = 256

_Sizes = tuple[tuple[int, ...], ...]


@dataclass
class _Ready:
    executable: Executable
    schedule: Schedule
    implementations: dict[int, str]
    dtype: torch.dtype
    device: torch.device
    last_call: int = 0


class SizeNotice:
    """Warns once, for all the runners that share it, of each way to be off the fast path."""

    def __init__(self) -> None:
        self._given = self._given_float32 = False

    def give(self, cause: str) -> None:
        if not self._given:
            self._given = True
            warnings.warn(
                f"convswap runs PyTorch's convolution at this input size: {cause}. "
                "To plan a size, pass it to optimize() in shapes=[...].",
                stacklevel=2,
            )

    def give_float32(self, layers: Sequence[str]) -> None:
        if not self._given_float32:
            self._given_float32 = True
            warnings.warn(
                f"convswap runs {len(layers)} int8 layers in float32, such as {layers[0]}, because "
                "their weights have changed since they were quantised. Optimise the model again.",
                RuntimeWarning,
                stacklevel=2,
            )


class RegionRunner:
    def __init__(
        self, region: Region, plans: Sequence[RegionPlan], notice: SizeNotice | None = None
    ) -> None:
        self.region, self.plans, self._notice = region, tuple(plans), notice or SizeNotice()
        self._planned = {_sizes(plan.input_shapes) for plan in plans}
        self.reset()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.region, self.plans, self._notice)

    def reset(self) -> None:
        """Forget the packed weights."""
        self._ready: dict[tuple[_Sizes, int], _Ready] = {}
        self._misses: dict[_Sizes, int] = {}
        self._calls = itertools.count(1)
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self, *inputs: Tensor, channels_last: bool = False) -> tuple[Tensor, ...] | None:
        # Each call into torch costs microseconds here, since the last run has emptied the caches.
        for x in inputs:
            if x.dim() != 4 or x.layout is not torch.strided:
                return None
        if (ready := self._find([shape_of(x) for x in inputs])) is None:
            return None
        for x in inputs:
            if x.dtype is not ready.dtype or x.device != ready.device:
                return None
        with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
            outputs = ready.executable(inputs, ready.schedule)
        if channels_last:
            return tuple(y.contiguous(memory_format=torch.channels_last) for y in outputs)
        return tuple(map(Tensor.contiguous, outputs))

    def implementations(self, *input_shapes: Shape) -> dict[int, str]:
        """What really runs at these shapes. Empty where the original computation does."""
        ready = self._find([(n, c, h, w) for n, c, h, w in input_shapes])
        return {} if ready is None else dict(ready.implementations)

    def profile(self, *inputs: Tensor) -> dict[int, float]:
        """The seconds of each operation in one call, by the value that it produces."""
        ready = self._find([shape_of(x) for x in inputs])
        return {} if ready is None else ready.executable.profile(inputs, ready.schedule)

    def _find(self, shapes: list[Shape]) -> _Ready | None:
        batch = shapes[0][0]
        if not self.plans or any(shape[0] != batch or 0 in shape for shape in shapes):
            return None
        key = (_sizes(shapes), self._nearest_plan(shapes))
        call = next(self._calls)
        if (ready := self._ready.get(key)) is None:
            # A lock for each process, because a fork can copy one that is held.
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if (ready := self._ready.get(key) or self._add(key, shapes, call)) is None:
                    return None
        ready.last_call = call
        return ready

    def _nearest_plan(self, shapes: list[Shape]) -> int:
        def distance(number: int) -> tuple[bool, float, float]:
            planned = self.plans[number].input_shapes
            pixels = math.prod(planned[0][2:]) / math.prod(shapes[0][2:])
            batch = planned[0][0] / shapes[0][0]
            return _sizes(planned) != _sizes(shapes), abs(math.log(pixels)), abs(math.log(batch))

        return min(range(len(self.plans)), key=distance) if len(self.plans) > 1 else 0

    def _add(self, key: tuple[_Sizes, int], input_shapes: list[Shape], call: int) -> _Ready | None:
        plan = self.plans[key[1]]
        try:
            shapes = self.region.shapes([(plan.input_shapes[0][0], *s[1:]) for s in input_shapes])
        except InputError:
            return None
        if key[0] not in self._planned and not self._make_room(key[0], call):
            self._notice.give(f"{UNPLANNED_SIZES} unplanned sizes are already in use")
            return None
        with torch.no_grad(), fork_safe_torch():
            ready = self._ready[key] = self._build(plan, shapes)
        for value, name in ready.implementations.items():
            if name != plan.choices.get(value, PLAIN_TORCH).implementation:
                self._notice.give(f"{self.region.convs[value].name} cannot run as planned")
                break
        return ready

    def _make_room(self, sizes: _Sizes, call: int) -> bool:
        unplanned = [key for key in list(self._ready) if key[0] not in self._planned]
        # A region that a model calls at several scales sees as many sizes for each new image.
        if len(unplanned) < UNPLANNED_SIZES * len(self._planned):
            return True
        if len(self._misses) > _REMEMBERED_MISSES:
            self._misses.clear()
        self._misses[sizes] = self._misses.get(sizes, 0) + 1
        oldest = min(unplanned, key=lambda key: self._ready[key].last_call)
        idle = call - self._ready[oldest].last_call
        if min(self._misses[sizes], idle) < _CALLS_TO_DISPLACE:
            return False
        del self._ready[oldest]
        self._misses.clear()
        return True

    def _build(self, plan: RegionPlan, shapes: list[Shape]) -> _Ready:
        sample, _ = next(iter(self.region.convs.values())).weights()
        quantized, target = still_quantized(self.region, plan), host_target()
        if moved := [self.region.convs[v].name for v in plan.quantized if v not in quantized]:
            self._notice.give_float32(moved)
        flow, convs, names = Dataflow.of(self.region, shapes, quantized), {}, {}
        with compiling_ahead() as compile_soon:  # while the next layers' weights are packed
            for value, choice, built in build_planned(flow, plan, target):
                convs[value], names[value] = built, choice.implementation
                if isinstance(built, PackedKernel):
                    compile_soon(built.kernel)
            executable = Executable(flow, convs, target, plan.in_torch)
        schedule = Schedule(plan.images_per_pass, plan.pass_per_thread, plan.cuda_graph)
        return _Ready(executable, schedule, names, sample.dtype, sample.device)


def _sizes(shapes: Sequence[Shape]) -> _Sizes:
    return tuple(tuple(shape[1:]) for shape in shapes)
