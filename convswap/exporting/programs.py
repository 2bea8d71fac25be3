"""Turns a model's regions into programs for a target, with generated code for every operation."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target, host_target
from convswap.exporting.wiring import REMEDY, RegionUse, Wiring
from convswap.ir.plan import Choice, RegionPlan
from convswap.ir.spec import ConvSpec
from convswap.kernels import registry
from convswap.kernels.cpu.generated import Native
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.layers import (
    PLAIN_TORCH,
    build_nearest,
    density_class,
    density_of,
    layer_specs,
    still_quantized,
)
from convswap.lowering.liveness import images_in_cache
from convswap.lowering.lower import has_kernel, lower
from convswap.lowering.program import Program
from convswap.ops.conv import Conv
from convswap.runtime.steps import NativeStep
from convswap.runtime.verification import operation_error, sample_maps
from convswap.standalone.bundle import Bundle, Launch
from convswap.standalone.processor import checkable
from convswap.standalone.rearranging import rearranging
from convswap.support.errors import InputError
from convswap.support.tolerance import LAYER_TOLERANCE
from convswap.tuning import timing_cache
from convswap.tuning.rules.ruleset import load_rules
from convswap.tuning.trials import run_trials


def bundle_of(
    name: str, wiring: Wiring, plans: Sequence[Sequence[RegionPlan]], target: Target
) -> tuple[Bundle, list[str]]:
    """The bundle, and the layers that could not follow their plan. There may be no plans."""
    layers = (layer for each in plans for plan in each for layer in plan.quantized.values())
    target = checkable(target, {layer.precision for layer in layers})
    # The caller's buffers come first. A key is one of the wiring's, or a value inside a region.
    ports: dict[object, int] = {b: i for i, b in enumerate([*wiring.inputs, *wiring.outputs])}
    numbers = defaultdict(itertools.count(len(ports)).__next__, ports)
    launches, replaced = [], list[str]()
    for part in wiring.parts:
        if not isinstance(part, RegionUse):
            buffers = tuple(numbers[buffer] for buffer in (*part.inputs, part.output))
            launches.append(Launch(rearranging(part.moves, target), buffers))
            continue
        outer = dict(enumerate(part.inputs))
        flow, own = _lowered(part, _plan_for(part, plans), target, replaced)
        outer.update(zip(flow.outputs, part.outputs, strict=True))
        for launch in own:
            keys = (outer.get(value, (part.index, value)) for value in launch.buffers)
            launches.append(replace(launch, buffers=tuple(numbers[key] for key in keys)))
    inputs, outputs = tuple(wiring.inputs.values()), tuple(wiring.outputs.values())
    return Bundle(name, target, inputs, outputs, tuple(launches), wiring.batch), replaced


def _plan_for(use: RegionUse, plans: Sequence[Sequence[RegionPlan]]) -> RegionPlan:
    offered = plans[use.index] if plans else ()
    unplanned = RegionPlan(use.shapes, {})
    return max(offered, key=lambda plan: plan.input_shapes == use.shapes, default=unplanned)


def _lowered(
    use: RegionUse, plan: RegionPlan, target: Target, replaced: list[str]
) -> tuple[Dataflow, list[Launch]]:
    """The launches' buffers are the dataflow's values."""
    convs, quantized = use.region.convs, still_quantized(use.region, plan)
    if moved := [convs[value].name for value in plan.quantized if value not in quantized]:
        raise InputError(
            f"the weights of {moved[0]} have changed since it was quantised. Optimise it again"
        )
    flow = Dataflow.of(use.region, use.region.shapes(use.shapes), quantized)
    for value in flow.operations:
        if value not in convs:
            _check_operation(flow, value, suspect=value in plan.in_torch)
    kernels = {}
    for value, spec in layer_specs(flow, torch.float32, "cpu", target).items():
        wanted = plan.choices.get(value, PLAIN_TORCH)
        choice, kernels[value] = _generated(convs[value], spec, wanted, target)
        if choice.implementation != wanted.implementation:
            replaced.append(convs[value].name)
    schedule = (plan.images_per_pass or images_in_cache(flow, target), plan.pass_per_thread)
    launches = []
    for stage in lower(flow, kernels, target, all_generated=True):
        assert isinstance(stage.work, Program)
        passes = (0, False) if stage.whole_batch else schedule
        launches.append(Launch(stage.work, (*stage.inputs, *stage.outputs), *passes))
    return flow, launches


def _check_operation(flow: Dataflow, value: int, *, suspect: bool) -> None:
    """A plan leaves an operation to torch if its kernel is slow, but also if it is wrong."""
    operation, inputs = flow.operations[value], flow.input_types(value)
    cause = None
    if not has_kernel(flow, value):
        cause = operation.decline([type_.shape for type_ in inputs]) or "it is too large"
    elif suspect:
        step = NativeStep(operation.kernel(inputs, flow.types[value], host_target()))
        if not operation_error(operation, step, sample_maps(inputs)) <= LAYER_TOLERANCE:
            cause = "its kernel failed parity"
    if cause:
        earlier = [conv.name for number, conv in flow.region.convs.items() if number < value]
        where = f"after {earlier[-1]}" if earlier else "before the first convolution"
        name = type(operation).__name__
        raise InputError(f"its {name} {where} runs in PyTorch, since {cause}. {REMEDY}")


def _generated(
    conv: Conv, spec: ConvSpec, wanted: Choice, target: Target
) -> tuple[Choice, PackedKernel]:
    if wanted.lossy:
        options = " and ".join(wanted.lossy)
        raise InputError(
            f"{conv.name} runs in PyTorch, since generated kernels have no {options}. "
            "Optimise it without that"
        )
    weight, bias = conv.weights()
    for choice in itertools.chain([wanted], _fastest_here(conv, spec)):
        adapted, built = build_nearest(choice, spec, weight, bias, target)
        if isinstance(built, PackedKernel):
            return adapted, built
    dense = (e for e in _generators(target) if e.name == "shift" and spec.operands in e.operands)
    refusals = (registry.refusal(each, spec) for each in dense)
    reason = "; ".join(dict.fromkeys(filter(None, refusals))) or "each failed when it was tried"
    raise InputError(
        f"no generated kernel can run {conv.name or 'a convolution'}: {reason}. {REMEDY}"
    )


def _generators(target: Target) -> list[Native]:
    return [each for each in registry.implementations(target) if isinstance(each, Native)]


def _fastest_here(conv: Conv, spec: ConvSpec) -> Iterator[Choice]:
    """Verified and timed on this machine: what the rules propose, and then any other."""
    weight, bias = conv.weights()
    density = density_of(weight)
    generated = {each.name for each in _generators(host_target())}
    proposed = generated & set(load_rules().propose(conv.name, spec, 1 - density).implementations)
    for names in (sorted(proposed), sorted(generated - proposed)):
        key = ("without torch", spec, density_class(density), names)
        if (trials := timing_cache.recall("cpu", *key)) is None:
            trials = run_trials(spec, weight, bias, {name: {} for name in names})
            if not any(trial.failed_parity for trial in trials):
                timing_cache.remember(trials, "cpu", *key)
        timed = [trial for trial in trials if trial.seconds is not None]
        yield from (trial.choice for trial in sorted(timed, key=lambda trial: trial.seconds))
