"""From a float model to the fastest of its narrow forms and its exact one."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from convswap.compress.analysis.damage import damage_warnings
from convswap.compress.analysis.judges import Judge, within
from convswap.compress.analysis.summary import Accuracy, OutputChange, PruningSummary
from convswap.compress.job import CompressionJob, open_job
from convswap.compress.options import CompressionOptions
from convswap.compress.prune.pipeline import prune_original
from convswap.compress.prune.request import PruningRequest
from convswap.compress.quantize.quantizer import TOO_COARSE, QuantizedModel, candidates
from convswap.compress.quantize.summary import LayerPrecision, QuantizationSummary
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.ir.plan import LayerDecision
from convswap.pipeline.borrowing import on_borrowed_plan
from convswap.pipeline.example_cost import example_cost
from convswap.pipeline.gains import measure_gains
from convswap.pipeline.half import MOST_HALF_ERROR, half_layers, weights_named, within_error
from convswap.pipeline.int8_step import LOSES_TOO_MUCH, Int8Step, exemptions
from convswap.pipeline.optimiser import Optimiser, Swap
from convswap.pipeline.planning import Preferences
from convswap.pipeline.precision import UNTRAINED, precisions_to_try
from convswap.pipeline.significance import measurably_faster, settled
from convswap.pipeline.stopwatch import PipelineStopwatch
from convswap.pipeline.timing import time_against_baselines, time_models
from convswap.report.steps import QUANTISATION, Alternative, LossyStep, pruning_steps
from convswap.runtime.runner import building_at_once, clamping
from convswap.support.gpu import on_device
from convswap.support.suggest import some_of
from convswap.tuning.precision import no_faster_when_narrow

_REMEDY = "Calibrate on images like the real ones, or keep the layers that matter in float32."
_NAMES_SHOWN = 3
_MUCH = 0.01  # of the arithmetic
_PROBE_BATCHES = 2
_IN_FLOAT32 = "in float32"


@dataclass(frozen=True)
class _Form:
    """The model in one precision, after its slow layers have gone back to float32."""

    precision: str
    quantized: QuantizedModel
    fast: OptimizedModel
    wide: Swap  # the same weights before rounding
    seconds: float  # that rounding took


def optimize_narrow(
    model: nn.Module, examples: Sequence[Example], preferences: Preferences, options: dict[str, Any]
) -> OptimizedModel:
    """`options` are the fields of `CompressionOptions`, or of `PruningRequest` to prune first."""
    optimiser = Optimiser(examples, preferences, options["progress"])
    request = CompressionOptions(**options) if "amount" not in options else None
    request = request or PruningRequest(**options, stopwatch=PipelineStopwatch(optimiser))
    precisions = precisions_to_try(options["precision"], examples[0].image.device)
    with open_job(model, request) as job:
        if "int8" not in precisions and not isinstance(request, PruningRequest):
            job.make_calibration_optional()
        _ = job.calibration, job.user_measure  # their mistakes show before the slow work
        job.runner = optimiser.run
        if len(precisions) > 1 or isinstance(request, PruningRequest):
            job.make_evaluation_repeatable()
        forms, pruning = _forms(job, request, precisions, optimiser)
        exact = optimiser.baseline(job.original)
        chosen, alternatives, assessed = _compare(job, forms, exact, optimiser)
        summary, steps = _describe(job, chosen, *assessed)
    if pruning and chosen.quantized.source is job.original and chosen is not forms[0]:
        pruning = None  # an unpruned form beat what the search found
    starts = [(each, exact) for each in pruning_steps(pruning)]
    starts += [(each, chosen.wide.fast) for each in steps]
    fast = chosen.fast
    measured = measure_gains(fast, starts, examples[0], preferences, job.progress)
    fast.report = replace(
        fast.report,
        pruning=pruning,
        quantization=summary,
        steps=measured,
        alternatives=alternatives,
    )
    return fast


def _forms(
    job: CompressionJob, request: CompressionOptions, precisions: list[str], optimiser: Optimiser
) -> tuple[list[_Form], PruningSummary | None]:
    """Each is within the limit that was asked for. The first follows from any pruning."""
    prunes = isinstance(request, PruningRequest)
    model, pruning, judge = job.original, None, None
    original = optimiser.swap(model, label=_IN_FLOAT32, every_size=not prunes)
    step = Int8Step(job, optimiser, original.planned) if "int8" in precisions else None
    if isinstance(request, PruningRequest):
        judge = None if request.max_drop is None else job.judge(float(request.max_drop))
        fits = step is not None and (judge is None or step.fit_unpruned(judge))
        model, pruning = prune_original(job, request, step if fits else None)
    wide, forms = optimiser.swap(model, label=_IN_FLOAT32), []
    halves = [each for each in precisions if each != "int8"]
    if step:
        quantized = step.result(model)
        if halves and judge is None:  # else it has been confirmed as it is
            quantized = step.with_half_rest(quantized)
        forms.append(_fastest("int8", quantized, wide, optimiser, step.seconds))
    # A search leaves no room for more, so half precision also stands without its pruning.
    starts = [wide] if judge is None or not step else []
    if judge and (step or model is not job.original):
        starts.append(optimiser.swap(job.original, label=_IN_FLOAT32))
    for start, precision in itertools.product(starts, halves):
        began = time.perf_counter()
        quantized = _in_half(job, start, precision)
        form = _fastest(precision, quantized, start, optimiser, time.perf_counter() - began)
        if judge and form.quantized.layers and not _is_confirmed(form.quantized, judge, optimiser):
            floats = form.quantized.without(form.quantized.layers, LOSES_TOO_MUCH.format(precision))
            form = replace(form, quantized=floats, fast=start.fast)
        forms.append(form)
    return forms, pruning


def _in_half(job: CompressionJob, wide: Swap, precision: str) -> QuantizedModel:
    planned, example = wide.planned, job.signature.example
    reasons = exemptions(job, planned)
    layers = half_layers(planned, candidates(reasons), getattr(torch, precision))
    if not UNTRAINED.get():
        probes = [load() for load in job.calibration.batches[:_PROBE_BATCHES]]
        for batches in filter(None, [probes, [example] * (not probes or not example.noise)]):
            layers = within_error(planned, layers, batches, MOST_HALF_ERROR)
    reasons = {name: why or TOO_COARSE.format(precision) for name, why in reasons.items()}
    return QuantizedModel(planned.model, {}, reasons, planned.model).with_layers(layers)


def _is_confirmed(quantized: QuantizedModel, judge: Judge, optimiser: Optimiser) -> bool:
    verdict = judge.weigh(simulation := optimiser.simulate(quantized))
    return within(verdict.expected, judge.limit) and not judge.confirm(simulation, verdict)[1]


def _fastest(
    precision: str, quantized: QuantizedModel, wide: Swap, optimiser: Optimiser, seconds: float
) -> _Form:
    """Layers that gain nothing go back to float32, and all do if the whole gains nothing."""
    preferences = optimiser.preferences
    while quantized.layers:
        narrow = optimiser.swap(quantized.model, quantized.layers)
        slow = no_faster_when_narrow(_decisions(wide), _decisions(narrow))
        slow -= {d.weight_name for d in _decisions(narrow) if preferences.insist_on(d)}
        if slow:
            names = weights_named(wide.planned.model, slow)
            mixed = quantized.without(names, f"{precision} is no faster there")
            if not _refuted(slow, narrow, mixed, optimiser):
                quantized = mixed
                continue
        if not (reason := narrow.fast.report.kept_original):
            insisted = preferences.force is not None or narrow.planned.plan.pinned
            if insisted or _faster(narrow.fast, wide.fast, optimiser.examples):
                return _Form(precision, quantized, narrow.fast, wide, seconds)
            reason = f"the model as a whole was no faster in {precision}"
        quantized = quantized.without(quantized.layers, reason)
    return _Form(precision, quantized, wide.fast, wide, seconds)


def _refuted(slow: set[str], narrow: Swap, mixed: QuantizedModel, optimiser: Optimiser) -> bool:
    """A layer's own timing may have been disturbed, so where much is at stake both models run."""
    decisions = _decisions(narrow)
    doubted = [each for each in decisions if each.weight_name in slow]
    if not mixed.layers or any(
        each.spec.narrow and each.choice.method == "eager" for each in doubted
    ):
        return False
    at_stake, whole = (sum(d.spec.multiply_adds for d in each) for each in (doubted, decisions))
    return at_stake >= _MUCH * whole and _faster(
        narrow.fast, optimiser.swap(mixed.model, mixed.layers).fast, optimiser.examples
    )


def _faster(fast: nn.Module, exact: nn.Module, examples: Sequence[Example]) -> bool:
    measures = [partial(time_against_baselines, fast, exact, None, each, None) for each in examples]
    return measurably_faster([settled(measure(), measure) for measure in measures])


def _decisions(swap: Swap) -> list[LayerDecision]:
    return [decision for decisions in swap.planned.plan.decisions for decision in decisions]


def _compare(
    job: CompressionJob, forms: Sequence[_Form], exact: nn.Module, optimiser: Optimiser
) -> tuple[_Form, tuple[Alternative, ...], tuple[Any, ...]]:
    """The fastest form, every form's time and cost, and what `_describe` needs of the winner."""
    models = {str(number): each for number, each in enumerate([exact, *(f.fast for f in forms)])}
    with on_device(optimiser.examples[0].image.device):
        base, *times = time_models(models, optimiser.examples[0]).values()
    gains = [each.speedup_over(base).median for each in times]
    best = gains.index(max(gains))
    changed = [bool(f.quantized.layers) or f.quantized.source is not job.original for f in forms]
    rows = [Alternative("float32", "exact", base.median, 1.0, chosen=not changed[best])]
    assessments = []
    for number, (form, gain) in enumerate(zip(forms, gains, strict=True)):
        quantized, native, change, accuracy = form.quantized, None, None, None
        if quantized.layers:
            planned = optimiser.swap(quantized.model, quantized.layers).planned
            native = on_borrowed_plan(quantized.model, quantized.layers, planned)
            with building_at_once(), clamping(False):
                change, accuracy = job.assess(optimiser.simulate(quantized), native=native)
        assessments.append((native, change, accuracy))
        description = (
            _layers_in(quantized) if quantized.layers else f"not used: {_reasons(quantized)}"
        )
        description += ", pruned" * (quantized.source is not job.original)
        row = Alternative(form.precision, description, None, None, change, accuracy)
        if changed[number]:
            row = replace(row, seconds=base.median / gain, gain=gain, chosen=number == best)
        rows.append(row)
    return forms[best], tuple(rows), assessments[best]


def _layers_in(quantized: QuantizedModel) -> str:
    counts = Counter(layer.precision for layer in quantized.layers.values()).most_common()
    total = len(quantized.layers.keys() | quantized.exemptions.keys())
    (precision, count), *others = counts
    return f"{count} of {total} layers in {precision}" + "".join(
        f" and {n} in {p}" for p, n in others
    )


def _reasons(quantized: QuantizedModel) -> str:
    return "; ".join(dict.fromkeys(quantized.exemptions.values()))


def _describe(
    job: CompressionJob,
    form: _Form,
    native: nn.Module | None,
    change: OutputChange | None,
    accuracy: Accuracy | None,
) -> tuple[QuantizationSummary, list[LossyStep]]:
    """With one step, or none if every layer is in float32."""
    calibration, quantized, precision = job.calibration, form.quantized, form.precision
    layers = tuple(
        LayerPrecision(
            name.removesuffix(".weight"),
            quantized.layers[name].precision if name in quantized.layers else "float32",
            quantized.exemptions.get(name, ""),
        )
        for name in job.weights(quantized.source)
    )
    steps, warnings, example_error, mismatch = [], [], None, ""
    if native and change:
        example_error, mismatch = example_cost(job, native, ranged=precision == "int8")
        step = LossyStep.assessed(
            QUANTISATION, _layers_in(quantized), calibration.kind, change, accuracy
        )
        if precision != "int8":  # nothing was fitted to this data, so its error holds for others
            step = replace(
                step, change=step.change or replace(change, agreement=None, kl_divergence=None)
            )
        steps = [step]
        warnings += damage_warnings(change, accuracy, "Quantising", _REMEDY)
        if sensitive := [each.name for each in layers if each.note == TOO_COARSE.format(precision)]:
            warnings.append(
                f"{len(sensitive)} of {len(layers)} layers would change the outputs too much in "
                f"{precision}, and stay in float32 at a cost in speed: "
                f"{some_of(sensitive, _NAMES_SHOWN)}."
            )
    else:
        warnings.append(
            f"No layer runs in {precision}, so nothing was quantised: {_reasons(quantized)}."
        )
    summary = QuantizationSummary(
        calibration.kind,
        calibration.description,
        job.seed,
        form.seconds,
        layers,
        (*warnings, *job.data_warnings()),
        example_error,
        mismatch,
    )
    return summary, steps
