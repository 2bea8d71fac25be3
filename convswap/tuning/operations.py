"""Verifies and times the kernels of operations other than convolutions, one by one."""

from __future__ import annotations

import functools
from collections.abc import Callable

from convswap.codegen.target import host_target
from convswap.lowering.dataflow import Dataflow
from convswap.ops.base import Operation
from convswap.runtime.steps import NativeStep
from convswap.runtime.verification import operation_is_right, operation_step, sample_maps
from convswap.support.timer import time_interleaved
from convswap.tuning import timing_cache
from convswap.tuning.race import arena_buffers, native_seconds

# Breaking a stretch also costs Python, copies and cold caches, so torch must win clearly.
_TORCH_LEAD, _BREAK_SECONDS = 3.0, 500e-6


def better_in_torch(flow: Dataflow) -> frozenset[int]:
    """The values whose kernel is wrong or slow. A wrong one is warned of."""
    in_torch, target = set(), host_target()
    for value, operation in flow.operations.items():
        if (step := operation_step(flow, value, target)) is None:
            continue
        planar = not any(type_.channels_last for type_ in step.kernel.tensors)
        if not operation_is_right(flow, value, step) or (planar and _slow(operation, step)):
            in_torch.add(value)
    return frozenset(in_torch)


def _slow(operation: Operation, step: NativeStep) -> bool:
    key = ("slower than torch", step.kernel.name)
    if (slow := timing_cache.recall("cpu", *key)) is None:
        maps = sample_maps(step.kernel.inputs)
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
