"""Turns a model's regions into programs for a target, with generated code for every operation."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from convswap.backends.cpu.backend import CpuBackend, cpu_backend
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.export.bundle import Bundle, Launch
from convswap.backends.cpu.export.processor import checkable
from convswap.backends.cpu.export.rearranging import rearranging
from convswap.backends.cpu.lowering import ProgramStage, stages_of
from convswap.backends.implementation import Routine, density_class, density_of
from convswap.formats.exporting.wiring import REMEDY, RegionUse, Wiring
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.conv import Conv
from convswap.ir.plan import PLAIN_TORCH, TORCH, Choice, RegionPlan
from convswap.ir.spec import ConvSpec
from convswap.runtime.building import operator_routine, still_quantized
from convswap.runtime.verification import operation_error, sample_maps
from convswap.support.errors import InputError
from convswap.support.tolerance import LAYER_TOLERANCE
from convswap.tuning import timing_cache
from convswap.tuning.rules import load_rules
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
    backend, routines = cpu_backend(target), {}
    specs = backend.layer_specs(flow)
    for value in flow.operations:
        if value in convs:
            wanted = plan.choices.get(value, PLAIN_TORCH)
            choice, routines[value] = _generated(backend, convs[value], specs[value], wanted)
            if choice.implementation != wanted.implementation:
                replaced.append(convs[value].name)
        elif not flow.is_alias(value):
            routines[value] = _operator(backend, flow, value, plan.kernels.get(value))
    launches = []
    for stage in stages_of(flow, routines, target, all_generated=True):
        assert isinstance(stage, ProgramStage)
        launches.append(
            Launch(stage.work, (*stage.inputs, *stage.outputs), *stage.batching(plan.schedule))
        )
    return flow, launches


def _operator(backend: CpuBackend, flow: Dataflow, value: int, name: str | None) -> Routine:
    """A plan leaves an operation to torch if its kernel is slow, but also if it is wrong."""
    operation, shapes = flow.operations[value], flow.input_shapes(value)
    if routine := operator_routine(backend, flow, value, None if name == TORCH else name):
        here = operator_routine(cpu_backend(), flow, value, None) if name == TORCH else None
        maps = sample_maps(flow.input_types(value)) if here else []
        if here is None or operation_error(operation, here, maps) <= LAYER_TOLERANCE:
            return routine
        cause = "its kernel failed parity"
    else:
        own = (each for each in backend.generators if isinstance(operation, each.operator))
        cause = next(filter(None, (g.decline(operation, shapes) for g in own)), "it is too large")
    earlier = [conv.name for number, conv in flow.region.convs.items() if number < value]
    where = f"after {earlier[-1]}" if earlier else "before the first convolution"
    kind = type(operation).__name__
    raise InputError(f"its {kind} {where} runs in PyTorch, since {cause}. {REMEDY}")


def _generated(
    backend: CpuBackend, conv: Conv, spec: ConvSpec, wanted: Choice
) -> tuple[Choice, Routine]:
    if wanted.lossy:
        options = " and ".join(wanted.lossy)
        raise InputError(
            f"{conv.name} runs in PyTorch, since generated kernels have no {options}. "
            "Optimise it without that"
        )
    weight, bias = conv.weights()
    for choice in itertools.chain([wanted], _fastest_here(conv, spec)):
        adapted, routine = backend.build_nearest(choice, spec, weight, bias)
        if backend.is_generated(adapted):
            return adapted, routine
    dense = (each for each in backend.implementations if each.generated and each.name == "shift")
    refusals = (each.decline(spec) for each in dense if spec.operands in each.operands)
    reason = "; ".join(dict.fromkeys(filter(None, refusals))) or "each failed when it was tried"
    raise InputError(
        f"no generated kernel can run {conv.name or 'a convolution'}: {reason}. {REMEDY}"
    )


def _fastest_here(conv: Conv, spec: ConvSpec) -> Iterator[Choice]:
    """Verified and timed on this machine: what the rules propose, and then any other."""
    weight, bias = conv.weights()
    density = density_of(weight)
    here = cpu_backend()
    generated = {each.name for each in here.implementations if each.generated}
    proposed = generated & set(load_rules().propose(conv.name, spec, 1 - density).implementations)
    for names in (sorted(proposed), sorted(generated - proposed)):
        key = ("without torch", spec, density_class(density), names)
        if (trials := timing_cache.recall(here, *key)) is None:
            trials = run_trials(spec, weight, bias, {name: {} for name in names})
            if not any(trial.failed_parity for trial in trials):
                timing_cache.remember(trials, here, *key)
        timed = [trial for trial in trials if trial.seconds is not None]
        yield from (trial.choice for trial in sorted(timed, key=lambda trial: trial.seconds))
