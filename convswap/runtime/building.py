"""The two ways to make a region ready for a size: as planned, or at once from general layers.

Both are generators that do a little work at each step, so that a call can pay for a part of it.
"""

import contextlib
import math
import time
from collections.abc import Container, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from convswap.backends.base import Backend, GeneralLayer, WeightStore
from convswap.backends.executable import Executable
from convswap.backends.implementation import Routine
from convswap.ir.dataflow import Dataflow
from convswap.ir.plan import PLAIN_TORCH, TORCH, RegionPlan, Schedule
from convswap.ir.precision import NarrowLayer, Quantization, QuantizedLayer
from convswap.ir.region import Region
from convswap.ir.spec import Shape
from convswap.runtime.verification import layer_is_right, operation_is_right
from convswap.support.errors import InputError
from convswap.support.threads import usable_threads

Result = TypeVar("Result")
# It yields True while it can only wait for the compiler.
Work = Generator[bool, None, Result]
GeneralLayers = Mapping[int, GeneralLayer]
# In place of an implementation's name.
GENERAL = "general"
_MULTIPLY_ADD_RATE, _BYTE_RATE = 100e9, 20e9  # a second; the first for each thread


def advance(work: Work[Result], seconds: float = math.inf) -> Result | None:
    """Take one step, and more for about that long. None until the work is finished."""
    deadline = time.perf_counter() + seconds
    try:
        while not (next(work) and seconds < math.inf) and time.perf_counter() < deadline:
            pass
    except StopIteration as end:
        return end.value
    return None


class Prebuilt(NamedTuple):
    """The very convolutions that the planner verified, by their value."""

    backend: Backend
    routines: Mapping[int, Routine]


@dataclass(eq=False)
class Ready:
    shapes: Sequence[Shape]  # of every value, at the plan's batch size
    executable: Executable
    schedule: Schedule
    implementations: dict[int, str]
    dtype: torch.dtype
    device: torch.device
    memory: dict[int, int] = field(default_factory=dict)  # see `Stage.memory`
    kernels: dict[int, Routine] = field(default_factory=dict)  # the routines that are generated
    last_call: int = 0


@dataclass(frozen=True)
class Blueprint:
    """A region with one of its plans, and what all sizes that follow that plan have in common."""

    region: Region
    plan: RegionPlan
    quantized: Mapping[int, NarrowLayer]
    dtype: torch.dtype
    device: torch.device

    def as_planned(
        self,
        shapes: Sequence[Shape],
        backend: Backend,
        store: WeightStore,
        prebuilt: Prebuilt | None = None,
        *,
        patient: bool = False,
    ) -> Work[Ready]:
        """Kernels compile on another thread, for which only a `patient` build takes no step.

        What the planner has not verified is verified here, and runs in torch if it is wrong.
        """
        flow, plan = Dataflow.of(self.region, shapes, self.quantized, self.dtype), self.plan
        convs, specs = self.region.convs, backend.layer_specs(flow)
        trusted = prebuilt is not None and prebuilt.backend is backend
        routines = dict(prebuilt.routines) if prebuilt and trusted else {}
        choices = {value: plan.choices.get(value, PLAIN_TORCH) for value in convs}
        new = [value for value in flow.operations if value not in routines]
        with backend.compiler(in_background=True) as compiler:
            for value in new:
                if value in convs:
                    layer = (choices[value], specs[value], *convs[value].weights())
                    choices[value], routines[value] = backend.build_nearest(*layer)
                elif routine := operator_routine(backend, flow, value, plan.kernels.get(value)):
                    routines[value] = routine
                if value in routines:
                    compiler.submit(routines[value])
                yield False
            for spec in specs.values():
                backend.precompile_general(spec, compiler)
            while patient and compiler.busy:
                yield True
            for value in (each for each in new if each in routines):
                if value not in convs:
                    if not (
                        trusted or operation_is_right(flow, value, routines[value], self.device)
                    ):
                        del routines[value]
                elif choices[value].implementation != TORCH and not choices[value].lossy:  # noqa: SIM102
                    if not layer_is_right(convs[value], specs[value], routines[value]):
                        choices[value] = PLAIN_TORCH
                        routines[value] = backend.build(
                            PLAIN_TORCH, specs[value], *convs[value].weights()
                        )
                yield False
            routines |= store.place({value: routines[value] for value in new if value in routines})
            executable = backend.lower(flow, routines, store)
            compiler.finish()
        in_torch = {value for value in convs if not backend.is_generated(choices[value])}
        memory = {id(routines[v]): self.weight_bytes[v] for v in in_torch} | executable.memory()
        names = {value: choice.implementation for value, choice in choices.items()}
        kernels = {value: each for value, each in routines.items() if value not in in_torch}
        return Ready(
            shapes, executable, plan.schedule, names, self.dtype, self.device, memory, kernels
        )

    def general_layers(self, backend: Backend) -> Work[GeneralLayers]:
        flow = Dataflow.of(self.region, self.region.shapes(self.plan.input_shapes), {}, self.dtype)
        convs, layers = self.region.convs, {}
        for value, spec in backend.layer_specs(flow).items():
            weight, bias = convs[value].weights()
            yield False
            layers[value] = backend.general_layer(spec, weight, bias)
            yield False
            if not layer_is_right(convs[value], one := replace(spec, batch=1), layers[value](one)):
                layers[value] = Backend.general_layer(backend, spec, weight, bias)
            yield False
        return layers

    def in_general(self, shapes: Sequence[Shape], backend: Backend, layers: GeneralLayers) -> Ready:
        """Compiles and packs nothing. An int8 layer rounds its input as its kernel would."""
        flow, convs = Dataflow.of(self.region, shapes, {}, self.dtype), self.region.convs
        routines: dict[int, Routine] = {}
        for value, at_size in layers.items():
            spec = convs[value].spec(shapes[convs[value].inputs[0]], self.dtype, self.device.type)
            routines[value] = at_size(spec)
            if (layer := self.quantized.get(value)) and layer.input:
                routines[value] = partial(_on_rounded, routines[value], layer.input)
        names = dict.fromkeys(routines, GENERAL)
        return Ready(
            shapes, backend.lower(flow, routines), Schedule(), names, self.dtype, self.device
        )

    def least_eager_seconds(self, shapes: Sequence[Shape], batch: int) -> float:
        """What the original would take on a very fast processor."""
        weights = self.weight_bytes
        touched = sum(size * math.prod(shapes[value][2:]) for value, size in weights.items())
        multiply_adds = batch * touched / self.dtype.itemsize
        arithmetic = multiply_adds / (usable_threads() * _MULTIPLY_ADD_RATE)
        return arithmetic + sum(weights.values()) / _BYTE_RATE

    @cached_property
    def weight_bytes(self) -> dict[int, int]:
        convs = self.region.convs.items()
        return {value: math.prod(conv.weight_shape) * self.dtype.itemsize for value, conv in convs}


def operator_routine(
    backend: Backend, flow: Dataflow, value: int, name: str | None
) -> Routine | None:
    """The kernel of that name, or else the back end's first. None leaves the operation to torch."""
    kernels = {} if name == TORCH else backend.operator_kernels(flow, value)
    build = kernels.get(name or "") or next(iter(kernels.values()), None)
    return build() if build else None


def still_quantized(
    region: Region, plan: RegionPlan, just_built: Container[int] = ()
) -> dict[int, NarrowLayer]:
    """The plan's narrow layers, but for those whose weights have since left their grid."""
    convs, kept = region.convs, {}
    for value, layer in plan.quantized.items():
        with contextlib.suppress(InputError):
            if isinstance(layer, QuantizedLayer) and value not in just_built:
                layer.integers(convs[value].weights()[0])
            kept[value] = layer
    return kept


def _on_rounded(routine: Routine, rounding: Quantization, x: Tensor, *residual: Tensor) -> Tensor:
    return routine(rounding.round_unclipped(x), *residual)
