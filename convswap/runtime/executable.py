"""A region's stages, loaded and ready to run at one image size."""

from __future__ import annotations

import time
from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor

from convswap.codegen.target import Target
from convswap.kernels.base import Built, LibraryCall, Step
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.liveness import images_in_cache
from convswap.lowering.lower import Stage, lower
from convswap.lowering.program import Program
from convswap.runtime.constants import ConstantStore
from convswap.runtime.cuda_graph import Replay
from convswap.runtime.loading import LoadedProgram
from convswap.runtime.steps import LibraryStep


@dataclass(frozen=True)
class Schedule:
    """How a batch goes through a stretch. See `RegionPlan`."""

    images_per_pass: int = 0
    pass_per_thread: bool = False
    cuda_graph: bool = False


class Executable:
    def __init__(
        self,
        flow: Dataflow,
        convs: Mapping[int, Built],
        target: Target,
        in_torch: Collection[int] = (),
        store: ConstantStore | None = None,
    ) -> None:
        self.flow = flow
        self.clips = any(layer.input for layer in flow.quantized.values())
        self._default_pass = images_in_cache(flow, target)
        inputs = range(flow.region.input_count)
        self._replay = Replay([(flow.batch, *flow.types[value].shape) for value in inputs])
        self.stages = [_loaded(stage, store) for stage in lower(flow, convs, target, in_torch)]

    def __call__(
        self,
        inputs: Sequence[Tensor],
        schedule: Schedule,
        seconds: dict[int, float] | None = None,
        counters: array | None = None,
    ) -> list[Tensor]:
        """The outputs. Operations' times add to `seconds`, and images' clipping to `counters`."""
        if schedule.cuda_graph and seconds is None:
            return self._replay(lambda tensors: self(tensors, Schedule()), inputs)
        values = dict(enumerate(inputs))
        scheduled = (schedule.images_per_pass or self._default_pass, schedule.pass_per_thread)
        for stage in self.stages:
            work, arguments = stage.work, [values[value] for value in stage.inputs]
            passes = (0, False) if stage.whole_batch else scheduled
            if not isinstance(work, LoadedProgram):
                start = time.perf_counter()
                step = cast(Step, work)
                result = step(*arguments, counters=counters) if stage.counts else step(*arguments)
                results, spent = [result], [time.perf_counter() - start]
            elif seconds is None:
                results = work(arguments, *passes, counters)
            else:
                results = work.new_outputs(len(arguments[0]))
                spent = work.profile([x.contiguous() for x in arguments] + results, *passes)
            if seconds is not None:
                for value, step_seconds in zip(stage.values, spent, strict=True):
                    seconds[value] += step_seconds
            values.update(zip(stage.outputs, results, strict=True))
            for value in stage.frees:
                del values[value]
        return [values[value] for value in self.flow.outputs]

    @property
    def calls_torch(self) -> bool:
        works: list[object] = [stage.work for stage in self.stages]
        return not all(isinstance(work, LoadedProgram) for work in works)

    def memory(self) -> dict[int, int]:
        """That of its programs. See `LoadedProgram.memory`."""
        works: list[object] = [stage.work for stage in self.stages]
        programs = [work for work in works if isinstance(work, LoadedProgram)]
        return {key: size for program in programs for key, size in program.memory().items()}

    def profile(self, inputs: Sequence[Tensor], schedule: Schedule) -> dict[int, float]:
        """The seconds that each operation takes in place, on the CPU."""
        seconds: dict[int, float] = defaultdict(float)
        self(inputs, schedule, seconds)
        return seconds


def _loaded(stage: Stage, store: ConstantStore | None) -> Stage:
    """The program's own copy of the weights is dropped with it."""
    if isinstance(stage.work, LibraryCall):
        return replace(stage, work=LibraryStep(stage.work).on_stored)
    if not isinstance(stage.work, Program):
        return stage
    return replace(stage, work=LoadedProgram(stage.work, store))  # type: ignore[arg-type]
