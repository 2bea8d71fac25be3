"""A region made ready to run at one image size: native stretches, with torch steps between."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from convswap.codegen.target import current_target
from convswap.ir.region import Linear, Region
from convswap.ir.spec import Shape
from convswap.kernels.base import Step
from convswap.kernels.cpu.linear import lone_linear_step
from convswap.lowering.liveness import images_in_cache, last_readers
from convswap.lowering.lower import build_stretch, joins_stretch
from convswap.runtime.cuda_graph import Replay
from convswap.runtime.program import NativeStep, Program


@dataclass(frozen=True)
class Schedule:
    """How a batch goes through a stretch. See `RegionPlan`."""

    images_per_pass: int = 0
    pass_per_thread: bool = False
    cuda_graph: bool = False


@dataclass(frozen=True)
class _Stage:
    run: Program | Callable[..., Tensor]
    inputs: Sequence[int]
    outputs: Sequence[int]
    step_values: Sequence[int]
    frees: Sequence[int]


class Executable:
    def __init__(
        self, region: Region, shapes: Sequence[Shape], conv_steps: Mapping[int, Step]
    ) -> None:
        self._outputs = region.outputs
        self._default_pass = images_in_cache(region, shapes)
        self._stages: list[_Stage] = []
        self._replay = Replay(shapes[: region.input_count])
        last = last_readers(region)
        operations = dict(enumerate(region.operations, region.input_count))
        image_shapes = [shape[1:] for shape in shapes]

        generated = any(isinstance(step, NativeStep) for step in conv_steps.values())

        def joins(value: int) -> bool:
            operation = operations[value]
            largest = max(image_shapes[i] for i in operation.inputs)
            return joins_stretch(operation, conv_steps.get(value), largest)

        for native, group in itertools.groupby(operations, joins):
            values = list(group)
            # Pooling and the like follow their neighbours, which avoids changes of layout.
            if not native or conv_steps.keys().isdisjoint(values):
                for value in values:
                    inputs = operations[value].inputs
                    frees = [v for v in {*inputs, value} if last[v] == value]
                    step = conv_steps.get(value, operations[value])
                    if generated and isinstance(step, Linear):
                        step = lone_linear_step(step, image_shapes[inputs[0]], current_target())
                    self._stages.append(_Stage(step, inputs, [value], [value], frees))
                continue
            read = sorted(
                {v for value in values for v in operations[value].inputs if v < values[0]}
            )
            written = [value for value in values if last[value] > values[-1]]
            program, step_values = build_stretch(
                {value: operations[value] for value in values},
                conv_steps,
                image_shapes,
                read,
                written,
            )
            frees = [value for value in read if last[value] <= values[-1]]
            self._stages.append(_Stage(program, read, written, step_values, frees))

    def __call__(
        self, inputs: Sequence[Tensor], schedule: Schedule, seconds: dict[int, float] | None = None
    ) -> list[Tensor]:
        """The region's outputs. Each operation's time is added to `seconds`, if given."""
        if schedule.cuda_graph and seconds is None:
            return self._replay(lambda tensors: self(tensors, Schedule()), inputs)
        values = dict(enumerate(inputs))
        passes = (schedule.images_per_pass or self._default_pass, schedule.pass_per_thread)
        for stage in self._stages:
            arguments = [values[value] for value in stage.inputs]
            if not isinstance(stage.run, Program):
                start = time.perf_counter()
                results, spent = [stage.run(*arguments)], [time.perf_counter() - start]
            elif seconds is None:
                results = stage.run(arguments, *passes)
            else:
                results = stage.run.new_outputs(len(arguments[0]))
                spent = stage.run.profile([x.contiguous() for x in arguments] + results, *passes)
            if seconds is not None:
                for value, step_seconds in zip(stage.step_values, spent, strict=True):
                    seconds[value] += step_seconds
            values.update(zip(stage.outputs, results, strict=True))
            for value in stage.frees:
                del values[value]
        return [values[value] for value in self._outputs]

    def profile(self, inputs: Sequence[Tensor], schedule: Schedule) -> dict[int, float]:
        """The seconds that each operation takes in place, on the CPU."""
        seconds: dict[int, float] = defaultdict(float)
        self(inputs, schedule, seconds)
        return seconds
