"""Turns a model's regions into programs for a target, with generated code for every operation."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from convswap.backends.cpu.backend import CpuBackend, cpu_backend
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.export.bundle import Bundle, Launch, Size
from convswap.backends.cpu.export.machine import checkable
from convswap.backends.cpu.export.object_file import digest
from convswap.backends.cpu.export.rearranging import rearranging
from convswap.backends.cpu.loading import NativeRoutine
from convswap.backends.cpu.lowering import ProgramStage, stages_of
from convswap.backends.implementation import Routine, density_class, density_of
from convswap.frontend.module.forward import Plans
from convswap.frontend.sizes import operation_at
from convswap.frontend.wiring import Rearrangement, RegionUse, Wiring
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.conv import Conv
from convswap.ir.plan import PLAIN_TORCH, TORCH, Choice, RegionPlan
from convswap.ir.spec import ConvSpec
from convswap.runtime.building import operator_routine, still_quantized
from convswap.runtime.verification import operation_error, sample_maps
from convswap.support.comparing import LAYER_TOLERANCE
from convswap.support.errors import InputError
from convswap.tuning.rules import load_rules
from convswap.tuning.timing import recall_timing, remember_timing
from convswap.tuning.trials import run_trials

REMEDY = (
    "Optimise and export a module that leaves this part out, and do it in the calling program; "
    "or serve the whole model from Python, with convswap.save"
)


def bundle_of(
    name: str, sizes: Sequence[tuple[Wiring, Plans]], target: Target
) -> tuple[Bundle, list[str]]:
    """The bundle, and the layers that could not follow their plan. There may be no plans."""
    every_plan = (plan for _, plans in sizes for each in plans for plan in each)
    precisions = {layer.precision for plan in every_plan for layer in plan.quantized.values()}
    lowering, launches = _Lowering(checkable(target, precisions)), []
    # The caller's buffers come first, and have the same numbers at every size.
    fresh = itertools.count(len(sizes[0][0].inputs) + len(sizes[0][0].outputs)).__next__
    for size, (wiring, plans) in enumerate(sizes):
        ports: dict[object, int] = {b: i for i, b in enumerate([*wiring.inputs, *wiring.outputs])}
        numbers = defaultdict(fresh, ports)
        for part in wiring.parts:
            for launch, keys in lowering.launches(part, plans, follows=size > 0):
                launches.append(replace(launch, buffers=tuple(numbers[k] for k in keys), size=size))
    shapes = tuple(Size((*w.inputs.values(),), (*w.outputs.values(),)) for w, _ in sizes)
    batch = max(wiring.batch for wiring, _ in sizes)
    return Bundle(name, lowering.target, shapes, tuple(launches), batch), lowering.replaced


class _Lowering:
    def __init__(self, target: Target) -> None:
        self.target, self._backend, self.replaced = target, cpu_backend(target), list[str]()
        self._first: dict[str, Choice] = {}  # each layer's at the first size
        self._packed: set[bytes] = set()

    def launches(
        self, part: RegionUse | Rearrangement, plans: Plans, follows: bool
    ) -> Iterator[tuple[Launch, Iterable[object]]]:
        """Each with its buffers: those of the wiring, or else keys for values inside a region."""
        if isinstance(part, Rearrangement):
            program = rearranging(part.moves, part.dtype, self.target)
            yield Launch(program, ()), (*part.inputs, part.output)
            return
        offered, unplanned = plans[part.index] if plans else (), RegionPlan(part.shapes, {})
        plan = max(offered, key=lambda plan: plan.input_shapes == part.shapes, default=unplanned)
        flow = _dataflow(part, plan)
        outer = dict(enumerate(part.inputs))
        outer.update(zip(flow.outputs, part.outputs.values(), strict=True))
        routines = dict(self._routines(flow, plan, follows))
        for stage in stages_of(flow, routines, self.target, all_generated=True):
            assert isinstance(stage, ProgramStage)
            keys = [outer.get(v, (part.index, v)) for v in (*stage.inputs, *stage.outputs)]
            yield Launch(stage.work, (), *stage.batching(plan.schedule)), keys

    def _routines(
        self, flow: Dataflow, plan: RegionPlan, follows: bool
    ) -> Iterator[tuple[int, Routine]]:
        convs, specs = flow.region.convs, self._backend.layer_specs(flow)
        for value in flow.operations:
            if value in convs:
                wanted = plan.choices.get(value, PLAIN_TORCH)
                yield value, self._layer(convs[value], specs[value], wanted, follows)
            elif not flow.is_alias(value):
                yield value, _operator(self._backend, flow, value, plan.kernels.get(value))

    def _layer(self, conv: Conv, spec: ConvSpec, wanted: Choice, follows: bool) -> Routine:
        """A further size gives up its own choice rather than pack the weights a second time."""
        choice, routine = _generated(self._backend, conv, spec, wanted)
        if follows and _weights(routine) not in self._packed and conv.name in self._first:
            other = _generated(self._backend, conv, spec, self._first[conv.name])
            choice, routine = other if _weights(other[1]) in self._packed else (choice, routine)
        self._first.setdefault(conv.name, choice)
        self._packed.add(_weights(routine))
        if choice.implementation != wanted.implementation and conv.name not in self.replaced:
            self.replaced.append(conv.name)
        return routine


def _weights(routine: Routine) -> bytes:
    assert isinstance(routine, NativeRoutine)
    return digest(max(routine.packed.constants, key=lambda constant: constant.nbytes))


def _dataflow(use: RegionUse, plan: RegionPlan) -> Dataflow:
    """With only the operations that its wanted outputs need."""
    convs, quantized = use.region.convs, still_quantized(use.region, plan)
    if moved := [convs[value].name for value in plan.quantized if value not in quantized]:
        raise InputError(
            f"the weights of {moved[0]} have changed since it was quantised. Optimise it again"
        )
    flow = Dataflow.of(use.region, use.region.shapes(use.shapes), quantized)
    outputs = tuple(flow.outputs[use.region.outputs.index(value)] for value in use.outputs)
    needed = set(outputs)
    for value, operation in reversed(flow.operations.items()):
        needed.update(operation.inputs if value in needed else ())
    operations = {value: each for value, each in flow.operations.items() if value in needed}
    return replace(flow, operations=operations, outputs=outputs)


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
    raise InputError(f"{operation_at(flow, value)} runs in PyTorch, since {cause}. {REMEDY}")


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
        if (trials := recall_timing(here, *key)) is None:
            trials = run_trials(spec, weight, bias, {name: {} for name in names})
            if not any(trial.failed_parity for trial in trials):
                remember_timing(trials, here, *key)
        timed = [trial for trial in trials if trial.seconds is not None]
        yield from (trial.choice for trial in sorted(timed, key=lambda trial: trial.seconds))
