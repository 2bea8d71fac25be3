"""Verifies and times the kernels of operations other than convolutions, one by one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from convswap.codegen.target import host_target
from convswap.ir.types import ValueType
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.lower import has_kernel
from convswap.ops.base import Operation
from convswap.runtime.steps import NativeStep
from convswap.support.timer import time_interleaved
from convswap.support.tolerance import LAYER_TOLERANCE, scaled_error
from convswap.tuning import timing_cache
from convswap.tuning.race import arena_buffers, native_seconds

# Breaking a stretch also costs Python, copies and cold caches, so torch must win clearly.
_TORCH_LEAD, _BREAK_SECONDS = 3.0, 500e-6


def better_in_torch(flow: Dataflow) -> frozenset[int]:
    """The values whose kernel is wrong or slow. A wrong one is warned of."""
    convs, in_torch = flow.region.convs, set()
    for value, operation in flow.operations.items():
        inputs, output = flow.input_types(value), flow.types[value]
        if value in convs or not has_kernel(flow, value) or _aliases(operation, inputs):
            continue
        step = NativeStep(operation.kernel(inputs, output, host_target()))
        maps = sample_maps(inputs)
        if not (error := operation_error(operation, step, maps)) <= LAYER_TOLERANCE:
            name = type(operation).__name__
            message = f"convswap runs a {name} in PyTorch, as its kernel is off by {error:.1e}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            in_torch.add(value)
        elif not any(t.channels_last for t in step.kernel.tensors) and _slow(operation, step, maps):
            in_torch.add(value)
    return frozenset(in_torch)


def sample_maps(types: Sequence[ValueType], batch: int = 1) -> list[Tensor]:
    """Seeded values that their types hold exactly."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(batch, *type_.shape) for type_ in types]
    maps = (torch.randn(s, generator=generator, dtype=torch.float32, device="cpu") for s in shapes)
    return [type_.decode(type_.encode(x)) for type_, x in zip(types, maps, strict=True)]


def operation_error(operation: Operation, step: NativeStep, maps: Sequence[Tensor]) -> float:
    actual, expected = step(*maps), operation(*maps)
    if actual.shape == expected.shape:
        expected = step.kernel.output.rounded_towards(expected, actual)
    return scaled_error(actual, expected)


def _aliases(operation: Operation, inputs: Sequence[ValueType]) -> bool:
    shapes = [type_.shape for type_ in inputs]
    return operation.part_starts(shapes) is not None or operation.view_start(shapes[0]) is not None


def _slow(operation: Operation, step: NativeStep, maps: Sequence[Tensor]) -> bool:
    key = ("slower than torch", step.kernel.name)
    if (slow := timing_cache.recall("cpu", *key)) is None:
        buffers = arena_buffers(step.kernel.tensors, [*maps, operation(*maps)])
        calls: dict[str, Callable[[], object]] = {
            "kernel": functools.partial(native_seconds, step, *buffers),
            "torch": functools.partial(operation, *maps),
        }
        spreads = time_interleaved(calls, budget=0, min_rounds=3, self_timed=["kernel"])
        kernel, in_torch = (min(spreads[name].samples) for name in calls)
        slow = kernel > _TORCH_LEAD * in_torch + _BREAK_SECONDS
        timing_cache.remember(slow, "cpu", *key)
    return slow
