"""A region lowered for one size: a list of stages, each of which is one call from Python."""

import time
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from convswap.backends.implementation import Routine, TypedRoutine
from convswap.ir.dataflow import Dataflow
from convswap.ir.plan import Schedule
from convswap.ir.precision import CLIPPING_LIMIT, NarrowLayer
from convswap.ir.types import ValueType


@dataclass(frozen=True)
class Stage:
    """One routine. Back ends add stages that run many operations in one call."""

    work: Any
    inputs: Sequence[int]
    outputs: Sequence[int]
    values: Sequence[int]  # to which each of its profile's times belongs
    typed: bool = False  # whether `work` takes stored values and counts their clipping

    native: ClassVar[bool] = False  # whether it runs without any torch operation

    def run(self, inputs: list[Tensor], schedule: Schedule, counters: array | None) -> list[Tensor]:
        return [self.work(*inputs, counters=counters) if self.typed else self.work(*inputs)]

    def profile(self, inputs: list[Tensor], schedule: Schedule) -> tuple[list[Tensor], list[float]]:
        start = time.perf_counter()
        return self.run(inputs, schedule, None), [time.perf_counter() - start]

    def memory(self) -> dict[int, int]:
        """The bytes of the blocks that it keeps alive, by identity, as others may share them."""
        return {}


class Executable:
    def __init__(self, flow: Dataflow, stages: Sequence[Stage]) -> None:
        self.flow, self.stages = flow, stages
        self.clips = any(layer.input for layer in flow.quantized.values())
        self.calls_torch = not all(stage.native for stage in stages)
        last = {value: stage for stage in stages for value in (*stage.inputs, *stage.outputs)}
        self._frees = [
            [v for v in {*s.inputs, *s.outputs} if last[v] is s and v not in flow.outputs]
            for s in stages
        ]

    def __call__(
        self,
        inputs: Sequence[Tensor],
        schedule: Schedule,
        counters: array | None = None,
        seconds: dict[int, float] | None = None,
    ) -> list[Tensor]:
        """The outputs. Images' clipping is added to `counters`, and times to `seconds`."""
        values = dict(enumerate(inputs))
        for stage, frees in zip(self.stages, self._frees, strict=True):
            arguments = [values[value] for value in stage.inputs]
            if seconds is None:
                results = stage.run(arguments, schedule, counters)
            else:
                results, spent = stage.profile(arguments, schedule)
                for value, own in zip(stage.values, spent, strict=True):
                    seconds[value] += own
            values.update(zip(stage.outputs, results, strict=True))
            for value in frees:
                del values[value]
        return [values[value] for value in self.flow.outputs]

    def memory(self) -> dict[int, int]:
        return {key: size for stage in self.stages for key, size in stage.memory().items()}

    def profile(self, inputs: Sequence[Tensor], schedule: Schedule) -> dict[int, float]:
        """The seconds that each operation takes in place, as the host sees them."""
        seconds: dict[int, float] = defaultdict(float)
        self(inputs, schedule, seconds=seconds)
        return seconds


def torch_stage(flow: Dataflow, value: int, routines: Mapping[int, Routine]) -> Stage:
    """One operation by itself, with whatever conversions its types need."""
    operation, result = flow.operations[value], flow.types[value]
    routine, types = routines.get(value, operation), (*flow.input_types(value), result)
    typed = any(type_.channels_last for type_ in types)
    if typed and not isinstance(routine, TypedRoutine):
        routine = _Converting(routine, types, flow.quantized.get(value))
    if isinstance(routine, TypedRoutine):
        routine, typed = routine.on_stored, True
    elif any(layer.planar for layer in flow.quantized.values()):
        leaves = value in flow.outputs
        routine = partial(
            _in_dtype, routine, result.element, flow.dtype if leaves else result.element
        )
    return Stage(routine, operation.inputs, [value], [value], typed)


def _in_dtype(routine: Routine, dtype: torch.dtype, result: torch.dtype, *inputs: Tensor) -> Tensor:
    """Between two half-precision layers, nothing is converted."""
    return routine(*(x.to(dtype) for x in inputs)).to(result)


@dataclass
class _Converting(TypedRoutine):
    """A routine in torch, among kernels that store their values in other types."""

    routine: Routine
    types: tuple[ValueType, ...]
    layer: NarrowLayer | None

    def on_stored(self, *inputs: Tensor, counters: array | None = None) -> Tensor:
        arguments, output = [*map(ValueType.decode, self.types, inputs)], self.types[-1]
        result = self.routine(*arguments)
        rounded = (self.layer and self.layer.input, arguments[0]), (output.quantization, result)
        for rounding, x in rounded:
            if rounding and counters is not None:
                for image, clipping in enumerate(rounding.clipping(x).tolist()):
                    counters[image] += int(clipping * CLIPPING_LIMIT)
        return output.encode(result)
