"""Runs a region on whatever it is called with, or says that the original has to."""

import contextlib
import itertools
import math
import os
import threading
from array import array
from collections.abc import Collection, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from convswap.backends.base import Backend, WeightStore
from convswap.backends.cpu.launch import fork_safe_torch, is_forked
from convswap.backends.devices import backend_for
from convswap.backends.implementation import Routine
from convswap.ir.plan import PLAIN_TORCH, RegionPlan
from convswap.ir.precision import CLIPPING_LIMIT
from convswap.ir.region import Region
from convswap.ir.spec import Shape, shape_of
from convswap.runtime.building import (
    Blueprint,
    GeneralLayers,
    Prebuilt,
    Ready,
    Work,
    advance,
    still_quantized,
)
from convswap.runtime.notices import Notices
from convswap.support.errors import InputError, first_line
from convswap.support.threads import switched

# Unplanned sizes get kernels while they hold less than this many times the region's weights,
_MEMORY_FACTOR, _LEAST_MEMORY = 3, 16 * 2**20
# and up to this many for each planned size: a region may be called at several scales.
_UNPLANNED_SIZES = 32
_CALLS_TO_BUILD, _FEW_SIZES = 3, 4
# Building costs about as much as this many calls, so a size must recur before it displaces another.
_CALLS_TO_DISPLACE = 64
_REMEMBERED_SIZES = 128
# The share of the original's time that a call may add, to pack general layers or build kernels.
_BUILDING_SHARE = 0.4

_Sizes = tuple[tuple[int, ...], ...]
_Key = tuple[_Sizes, int]  # with the number of the nearest plan

_AT_ONCE = ContextVar("building_at_once", default=False)
_CLAMPING = ContextVar("clamping", default=False)


def building_at_once(on: bool = True) -> contextlib.AbstractContextManager[bool]:
    """A call at a new size waits for its kernels, for callers that measure or check those."""
    return switched(_AT_ONCE, on)


def clamping(on: bool = True) -> contextlib.AbstractContextManager[bool]:
    """int8's result stands however much was clipped, for callers that time or check its kernels."""
    return switched(_CLAMPING, on)


class RegionRunner:
    """An unplanned size runs on general layers while its own kernels are built."""

    def __init__(
        self,
        region: Region,
        plans: Sequence[RegionPlan],
        notices: Notices | None = None,
        in_lossy_model: bool = False,
        uncalibrated: Collection[int] = (),
    ) -> None:
        """The int8 layers that give the `uncalibrated` values run in float32."""
        self._uncalibrated = uncalibrated
        self._in_lossy_model = in_lossy_model or any(plan.lossy for plan in plans)
        self.region, self.plans, self._notices = region, tuple(plans), notices or Notices()
        self._planned = {_sizes(plan.input_shapes) for plan in plans}
        self.reset()

    def __reduce__(self) -> tuple[type, tuple]:
        settings = (self._notices, self._in_lossy_model, self._uncalibrated)
        return type(self), (self.region, self.plans, *settings)

    def reset(self) -> None:
        """Forget the packed weights."""
        self._blueprints: dict[int, Blueprint] = {}
        self._store: WeightStore | None = None
        self._prebuilt: dict[int, Prebuilt] = {}
        self._ready: dict[_Key, Ready] = {}
        self._general_layers: GeneralLayers | None = None
        self._packing: Work[GeneralLayers] | None = None
        self._general: dict[_Key, Ready] = {}
        self._misses: dict[_Key, int] = {}  # calls of sizes without kernels, the latest last
        self._building: tuple[_Key, Work[Ready]] | None = None
        self._failed: set[_Key] = set()
        self._calls = itertools.count(1)
        self._locks: dict[int, threading.Lock] = {}

    def adopt(self, number: int, prebuilt: Prebuilt) -> None:
        """Spares packing one plan's layers. Their constants are placed, from today's weights."""
        self._prebuilt[number] = prebuilt
        self._store = self._store or prebuilt.backend.weight_store()
        self._store.adopt(prebuilt.routines.values())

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
        if is_forked() and ready.executable.calls_torch:
            with fork_safe_torch():
                return self._run(ready, inputs, channels_last)
        return self._run(ready, inputs, channels_last)

    def _run(
        self, ready: Ready, inputs: Sequence[Tensor], channels_last: bool
    ) -> tuple[Tensor, ...]:
        executable = ready.executable
        counters = array("q", bytes(8 * len(inputs[0]))) if executable.clips else None
        with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
            outputs = executable(inputs, ready.schedule, counters)
            if counters and max(counters) >= CLIPPING_LIMIT and not _CLAMPING.get():
                unfit = [image for image, count in enumerate(counters) if count >= CLIPPING_LIMIT]
                self._notices.out_of_range()
                with fork_safe_torch():
                    again = executable.flow.simulate([x[unfit] for x in inputs])
                    for output, exact in zip(outputs, again, strict=True):
                        output[unfit] = exact
        if channels_last:
            return tuple(y.contiguous(memory_format=torch.channels_last) for y in outputs)
        return tuple(map(Tensor.contiguous, outputs))

    def implementations(self, *input_shapes: Shape) -> dict[int, str]:
        """What really runs at these shapes. Empty where the original computation does."""
        ready = self.ready_for(*input_shapes)
        return {} if ready is None else dict(ready.implementations)

    def planned_kernels(self) -> dict[int, dict[int, Routine]]:
        """For each plan whose own size has been built."""
        return {
            number: ready.kernels
            for (sizes, number), ready in self._ready.items()
            if sizes == _sizes(self.plans[number].input_shapes)
        }

    def ready_for(self, *input_shapes: Shape) -> Ready | None:
        """What runs at these shapes, for profiling."""
        return self._find([(n, c, h, w) for n, c, h, w in input_shapes])

    def _find(self, shapes: list[Shape]) -> Ready | None:
        batch = shapes[0][0]
        if not self.plans or any(shape[0] != batch or 0 in shape for shape in shapes):
            return None
        key = (_sizes(shapes), self._nearest_plan(shapes))
        call = next(self._calls)
        if (ready := self._ready.get(key)) is None:
            # A lock for each process, because a fork can copy one that is held.
            with self._locks.setdefault(os.getpid(), threading.Lock()), torch.no_grad():
                ready = self._ready.get(key) or self._add(key, shapes, call)
            if ready is None:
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

    def _add(self, key: _Key, input_shapes: list[Shape], call: int) -> Ready | None:
        """For a size that has no kernels yet."""
        with fork_safe_torch():
            blueprint, general = self._blueprint(key[1]), self._general.get(key)
        backend, plan = backend_for(blueprint.device), blueprint.plan  # with all of torch's threads
        self._store = store = self._store or backend.weight_store()
        planned_batch = [(plan.input_shapes[0][0], *shape[1:]) for shape in input_shapes]
        try:
            shapes = general.shapes if general else self.region.shapes(planned_batch)
        except InputError:
            return None
        if not (planned := key[0] in self._planned):
            self._note_miss(key)
        # General layers have no lossy options, which change the result.
        lossy = any(choice.lossy for choice in plan.choices.values())
        with fork_safe_torch():
            if planned or lossy or not backend.has_general_layers or _AT_ONCE.get():
                if not planned and not self._make_room(key, call):
                    return None
                prebuilt = self._prebuilt.pop(key[1], None) if planned else None
                return self._install(
                    key, advance(blueprint.as_planned(shapes, backend, store, prebuilt))
                )
            seconds = _BUILDING_SHARE * blueprint.least_eager_seconds(shapes, input_shapes[0][0])
            if general is None:
                if (layers := self._pack(blueprint, backend, seconds)) is None:
                    return None
                general = self._general[key] = blueprint.in_general(shapes, backend, layers)
                self._misses[key] = 1
            if self._worth_building(key, call) and self._make_room(key, call):
                self._building = key, blueprint.as_planned(shapes, backend, store, patient=True)
            self._build_on(seconds)
        return self._ready.get(key, general)

    def _build_on(self, seconds: float) -> None:
        """Any call that lacks kernels takes the one build in progress a little further."""
        if self._building is None:
            return
        (key, work), self._building = self._building, None
        try:
            if self._install(key, advance(work, seconds)) is None:
                self._building = key, work
        except Exception as error:  # general layers carry on
            self._failed.add(key)
            self._notices.slow_size(f"it could not be prepared ({first_line(error)})")

    def _worth_building(self, key: _Key, call: int) -> bool:
        if self._building or key in self._failed:
            return False
        # Among many sizes, one must recur for longer before its kernels pay for their building.
        lately = call - _CALLS_TO_DISPLACE
        in_use = sum(each.last_call > lately for each in self._general.values())
        few = in_use <= _FEW_SIZES * len(self._planned)
        return self._misses[key] >= (_CALLS_TO_BUILD if few else _CALLS_TO_DISPLACE)

    def _blueprint(self, number: int) -> Blueprint:
        if number not in self._blueprints:
            plan, convs = self.plans[number], self.region.convs
            sample, _ = next(iter(convs.values())).weights()
            just_built = self._prebuilt[number].routines if number in self._prebuilt else {}
            on_grid = still_quantized(self.region, plan, just_built)
            lost = self._uncalibrated
            quantized = {v: each for v, each in on_grid.items() if not (each.input and v in lost)}
            if moved := [convs[value].name for value in plan.quantized if value not in quantized]:
                self._notices.in_float32(moved)
            self._blueprints[number] = Blueprint(
                self.region, plan, quantized, sample.dtype, sample.device
            )
        return self._blueprints[number]

    def _pack(self, blueprint: Blueprint, backend: Backend, seconds: float) -> GeneralLayers | None:
        """A few layers in each call, as all of them take several times as long as the original."""
        if self._general_layers is None:
            work, self._packing = self._packing or blueprint.general_layers(backend), None
            # The original would skip all lossy layers, and in a forked child it would hang.
            at_once = self._in_lossy_model or is_forked()
            self._general_layers = advance(work, math.inf if at_once else seconds)
            self._packing = work if self._general_layers is None else None
        return self._general_layers

    def _note_miss(self, key: _Key) -> None:
        self._misses[key] = self._misses.pop(key, 0) + 1
        if len(self._misses) > _REMEMBERED_SIZES:
            oldest = next(iter(self._misses))
            del self._misses[oldest]
            self._general.pop(oldest, None)
            self._failed.discard(oldest)

    def _install(self, key: _Key, ready: Ready | None) -> Ready | None:
        if ready is None:
            return None
        self._ready[key], ready.last_call = ready, next(self._calls)
        self._misses.pop(key, None)
        self._general.pop(key, None)
        choices = self.plans[key[1]].choices
        for value, name in ready.implementations.items():
            if name != choices.get(value, PLAIN_TORCH).implementation:
                self._notices.slow_size(f"{self.region.convs[value].name} cannot run as planned")
                break
        return ready

    def _make_room(self, key: _Key, call: int) -> bool:
        """For one more unplanned size. Sizes that are all in use never displace each other."""
        while unplanned := self._unplanned_if_full(self._blueprint(key[1])):
            oldest = min(unplanned, key=lambda each: self._ready[each].last_call)
            idle = call - self._ready[oldest].last_call
            turn = len(self._ready) + len(self._misses)  # calls, if all sizes take turns
            if self._misses[key] < _CALLS_TO_DISPLACE or idle < max(_CALLS_TO_DISPLACE, 4 * turn):
                self._notices.slow_size(
                    "other unplanned sizes hold all the memory that is set aside"
                )
                return False
            del self._ready[oldest]
        return True

    def _unplanned_if_full(self, blueprint: Blueprint) -> list[_Key]:
        unplanned = [key for key in self._ready if key[0] not in self._planned]
        held = {block: size for key in unplanned for block, size in self._ready[key].memory.items()}
        for key in self._ready.keys() - unplanned:
            for block in self._ready[key].memory:
                held.pop(block, None)
        allowed = max(_MEMORY_FACTOR * sum(blueprint.weight_bytes.values()), _LEAST_MEMORY)
        scales = len(self._planned)
        full = sum(held.values()) >= allowed * scales or len(unplanned) >= _UNPLANNED_SIZES * scales
        return unplanned if full else []


def _sizes(shapes: Sequence[Shape]) -> _Sizes:
    return tuple(tuple(shape[1:]) for shape in shapes)
