"""Verifies and times the candidates for operations other than convolutions, one by one."""

import operator
from collections.abc import Mapping
from dataclasses import replace

from convswap.backends.base import Backend
from convswap.backends.implementation import Routine
from convswap.ir.dataflow import Dataflow
from convswap.ir.plan import TORCH
from convswap.runtime.verification import operation_is_right, sample_maps
from convswap.support.timer import time_interleaved
from convswap.tuning import timing_cache


def choose_kernels(backend: Backend, flow: Dataflow) -> tuple[dict[int, str], dict[int, Routine]]:
    """Each operation's best kernel by name, and those that are not torch's, built.

    A wrong kernel is warned of.
    """
    names, routines = {}, {}
    for value in flow.operations:
        if not (builders := backend.operator_kernels(flow, value)):
            continue
        built = {name: build() for name, build in builders.items()}
        right = {
            n: r for n, r in built.items() if operation_is_right(flow, value, r, backend.device)
        }
        names[value] = _fastest(backend, flow, value, right)
        if names[value] != TORCH:
            routines[value] = right[names[value]]
    return names, routines


def _fastest(backend: Backend, flow: Dataflow, value: int, kernels: Mapping[str, Routine]) -> str:
    operation, types = flow.operations[value], [*flow.input_types(value), flow.types[value]]
    rivals = dict(kernels)
    # Among narrow layers, torch would have to convert the maps both ways.
    # In a tie torch may choose otherwise than the kernel that an export has.
    if not (kernels and (operation.discrete or any(type_.channels_last for type_ in types))):
        rivals[TORCH] = operation
    if len(rivals) == 1:
        return next(iter(rivals))
    key = (replace(operation, inputs=()), types, flow.dtype, list(rivals))
    if (name := timing_cache.recall(backend, *key)) is None:
        maps = [x.to(backend.device, flow.dtype) for x in sample_maps(types[:-1])]
        calls = {name: backend.timer(routine, maps, {}).run for name, routine in rivals.items()}
        spreads = time_interleaved(calls, budget=0, min_rounds=3, clock=operator.call)
        seconds = {name: min(spread.samples) for name, spread in spreads.items()}
        if TORCH in seconds:
            seconds[TORCH] = backend.torch_in_place(seconds[TORCH])
        timing_cache.remember(name := min(seconds, key=seconds.__getitem__), backend, *key)
    return name
