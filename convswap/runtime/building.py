"""The two ways to make a region ready for a size: as planned, or at once from general layers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from convswap.codegen.kernel import PackedKernel, compiling_ahead
from convswap.codegen.target import Target
from convswap.ir.narrow import NarrowLayer
from convswap.ir.plan import RegionPlan
from convswap.ir.quantization import Quantization
from convswap.ir.spec import Shape
from convswap.kernels.base import Built, Step
from convswap.kernels.cpu import any_size
from convswap.kernels.torch.library import Eager
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.layers import PLAIN_TORCH, Prebuilt, build_choice, build_planned, layer_specs
from convswap.ops.region import Region
from convswap.runtime.background import Work
from convswap.runtime.constants import ConstantStore
from convswap.runtime.executable import Executable, Schedule
from convswap.runtime.general import GeneralLayer, general_layer
from convswap.runtime.verification import layer_is_right, operation_is_right, operation_step

GeneralLayers = Mapping[int, GeneralLayer]
# In place of an implementation's name.
GENERAL = "general"
_MULTIPLY_ADD_RATE, _BYTE_RATE = 100e9, 20e9  # a second; the first for each thread


@dataclass(eq=False)
class Ready:
    shapes: Sequence[Shape]  # of every value, at the plan's batch size
    executable: Executable
    schedule: Schedule
    implementations: dict[int, str]
    dtype: torch.dtype
    device: torch.device
    memory: dict[int, int] = field(default_factory=dict)  # see `LoadedProgram.memory`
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
        target: Target,
        store: ConstantStore,
        *,
        hurry: bool,
        prebuilt: Prebuilt | None = None,
    ) -> Work[Ready]:
        """In a `hurry`, kernels compile on another thread while the next weights are packed.

        What the planner has not verified is verified here, and runs in torch if it is wrong.
        """
        flow, plan = Dataflow.of(self.region, shapes, self.quantized), self.plan
        convs: dict[int, Built] = {}
        names, loaded, memory = {}, [], {}
        with compiling_ahead() if hurry else contextlib.nullcontext() as compile_soon:
            for value, choice, built in build_planned(flow, plan, target, prebuilt):
                convs[value], names[value] = built, choice.implementation
                if not isinstance(built, PackedKernel):
                    memory[id(built)] = self.weight_bytes[value]
                elif compile_soon:
                    compile_soon(built.kernel)
                else:
                    loaded.append(built.kernel.compile())
                yield
            specs = layer_specs(flow, self.dtype, self.device.type, target)
            for value, spec in specs.items():
                conv, wanted = self.region.convs[value], plan.choices.get(value, PLAIN_TORCH)
                trusted = (
                    names[value] == "torch" or wanted.lossy or (value, spec) in (prebuilt or ())
                )
                if not trusted and not layer_is_right(conv, spec, convs[value]):
                    convs[value] = build_choice(PLAIN_TORCH, spec, *conv.weights(), target)
                    names[value] = PLAIN_TORCH.implementation
                yield
            in_torch = set(plan.in_torch)
            for value in flow.operations if self.device.type == "cpu" and prebuilt is None else ():
                step = None if value in in_torch else operation_step(flow, value, target)
                if step is not None and not operation_is_right(flow, value, step):
                    in_torch.add(value)
                yield
            if compile_soon:  # so that a call at a new size never has to
                general = (any_size.kernel(s, target) for s in specs.values() if any_size.takes(s))
                for kernel in {kernel.source: kernel for kernel in general}.values():
                    compile_soon(kernel)
            executable = Executable(flow, convs, target, in_torch, store)
        schedule = Schedule(plan.images_per_pass, plan.pass_per_thread, plan.cuda_graph)
        memory |= executable.memory()
        return Ready(shapes, executable, schedule, names, self.dtype, self.device, memory)

    def general_layers(self, target: Target) -> Work[GeneralLayers]:
        """On the CPU only."""
        flow = Dataflow.of(self.region, self.region.shapes(self.plan.input_shapes))
        convs, layers = self.region.convs, {}
        for value, spec in layer_specs(flow, self.dtype, "cpu", target).items():
            weight, bias = convs[value].weights()
            yield
            layers[value] = general_layer(spec, weight, bias, target)
            yield
            if not layer_is_right(convs[value], one := replace(spec, batch=1), layers[value](one)):
                layers[value] = partial(Eager(target).build, weight=weight, bias=bias, tiling={})
            yield
        return layers

    def in_general(self, shapes: Sequence[Shape], target: Target, layers: GeneralLayers) -> Ready:
        """Compiles and packs nothing. An int8 layer rounds its input as its kernel would."""
        flow, convs = Dataflow.of(self.region, shapes), self.region.convs
        steps: dict[int, Built] = {}
        for value, at_size in layers.items():
            step = at_size(convs[value].spec(shapes[convs[value].inputs[0]], self.dtype, "cpu"))
            layer = self.quantized.get(value)
            steps[value] = (
                partial(_on_rounded, step, layer.input) if layer and layer.input else step
            )
        executable = Executable(flow, steps, target, in_torch=flow.operations)
        names = dict.fromkeys(steps, GENERAL)
        return Ready(shapes, executable, Schedule(), names, self.dtype, self.device)

    def least_eager_seconds(self, shapes: Sequence[Shape], batch: int, threads: int) -> float:
        """What the original would take on a very fast processor."""
        weights = self.weight_bytes
        touched = sum(size * math.prod(shapes[value][2:]) for value, size in weights.items())
        multiply_adds = batch * touched / self.dtype.itemsize
        return multiply_adds / (threads * _MULTIPLY_ADD_RATE) + sum(weights.values()) / _BYTE_RATE

    @cached_property
    def weight_bytes(self) -> dict[int, int]:
        convs = self.region.convs.items()
        return {value: math.prod(conv.weight_shape) * self.dtype.itemsize for value, conv in convs}


def _on_rounded(step: Step, rounding: Quantization, x: Tensor, *residual: Tensor) -> Tensor:
    return step(rounding.round_unclipped(x), *residual)
