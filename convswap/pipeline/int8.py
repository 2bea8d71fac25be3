"""From a float model to the faster of its int8 form and its exact one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from convswap.compress.analysis.damage import damage_warnings
from convswap.compress.job import CompressionJob, open_job
from convswap.compress.options import CompressionOptions
from convswap.compress.prune.pipeline import prune_original
from convswap.compress.prune.request import PruningRequest
from convswap.compress.quantize.quantizer import SENSITIVE, QuantizedModel
from convswap.compress.quantize.summary import LayerPrecision, QuantizationSummary
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.ir.plan import LayerDecision
from convswap.pipeline.gains import measure_gains
from convswap.pipeline.int8_step import Int8Step, weights_named
from convswap.pipeline.planning import Preferences
from convswap.pipeline.significance import NOISE
from convswap.pipeline.swap import PlannedModel, finish, prepare
from convswap.pipeline.timing import time_models
from convswap.report.steps import QUANTISATION, LossyStep, pruning_steps
from convswap.support.progress import Progress
from convswap.support.suggest import some_of
from convswap.tuning.precision import no_faster_in_int8

NO_FASTER = "int8 is no faster there"
_REMEDY = "Calibrate on images like the real ones, or keep the layers that matter in float32."
_NAMES_SHOWN = 3


def optimize_int8(
    model: nn.Module, examples: Sequence[Example], preferences: Preferences, options: dict[str, Any]
) -> OptimizedModel:
    """`options` are the fields of `CompressionOptions`, or of `PruningRequest` to prune first."""
    request = (PruningRequest if "amount" in options else CompressionOptions)(**options)
    with open_job(model, request) as job:
        _ = job.calibration, job.user_measure  # their mistakes show before the slow work
        model, pruning = job.original, None
        step = Int8Step(job, examples, preferences)
        if isinstance(request, PruningRequest):
            job.make_evaluation_repeatable()
            fits = request.max_drop is None or step.fit_unpruned(job.judge(float(request.max_drop)))
            model, pruning = prune_original(job, request, step if fits else None)
        result = _swap_quantized(step, model, examples, preferences, job.progress)
        summary, steps = _describe(job, result)
    starts = [(each, job.original) for each in pruning_steps(pruning)]
    starts += [(each, result.exact) for each in steps]
    fast = result.fast
    measured = measure_gains(fast, starts, examples[0], preferences, job.progress)
    fast.report = replace(fast.report, pruning=pruning, quantization=summary, steps=measured)
    return fast


@dataclass(frozen=True)
class Int8Result:
    """`fast` is `exact` if no layer is in int8."""

    fast: OptimizedModel
    exact: OptimizedModel
    quantized: QuantizedModel
    seconds: float


def _swap_quantized(
    step: Int8Step,
    model: nn.Module,
    examples: Sequence[Example],
    preferences: Preferences,
    progress: Progress,
) -> Int8Result:
    """`model` is the job's original, or its pruned form."""
    wide = prepare(model, examples, preferences, _labelled(progress, "float32"))
    exact = finish(wide, _labelled(progress, "float32"))
    fast, quantized = _fastest(step.result(model), wide, exact, progress)
    return Int8Result(fast, exact, quantized, step.seconds)


def _fastest(
    quantized: QuantizedModel, wide: PlannedModel, exact: OptimizedModel, progress: Progress
) -> tuple[OptimizedModel, QuantizedModel]:
    """Layers that gain nothing go back to float32, and all do if the whole gains nothing."""
    examples, preferences = wide.examples, wide.preferences
    while quantized.layers:
        narrow = prepare(quantized.model, examples, preferences, progress, quantized.layers)
        slow = no_faster_in_int8(_decisions(wide), _decisions(narrow))
        slow -= {d.weight_name for d in _decisions(narrow) if preferences.insist_on(d)}
        if slow:
            quantized = quantized.without(weights_named(wide.model, slow), NO_FASTER)
            continue
        fast = finish(narrow, progress)
        if not (reason := fast.report.kept_original):
            insisted = preferences.force is not None or narrow.plan.pinned
            if insisted or _faster(fast, exact, examples):
                return fast, quantized
            reason = "the model as a whole was no faster in int8"
        quantized = quantized.without(quantized.layers, reason)
    return exact, quantized


def _faster(fast: nn.Module, exact: nn.Module, examples: Sequence[Example]) -> bool:
    """At one size at least, and slower at none."""
    times = [time_models({"int8": fast, "exact": exact}, example) for example in examples]
    gains = [each["int8"].speedup_over(each["exact"]).median for each in times]
    return max(gains) >= NOISE and min(gains) * NOISE >= 1


def _decisions(planned: PlannedModel) -> list[LayerDecision]:
    return [decision for decisions in planned.plan.decisions for decision in decisions]


def _labelled(progress: Progress, label: str) -> Progress:
    return lambda stage, done, total: progress(f"{stage}, in {label}", done, total)


def _describe(
    job: CompressionJob, result: Int8Result
) -> tuple[QuantizationSummary, list[LossyStep]]:
    """With one step, which is assessed here, or none if every layer is in float32."""
    quantized, calibration = result.quantized, job.calibration
    layers = tuple(
        LayerPrecision(
            name.removesuffix(".weight"),
            "int8" if name in quantized.layers else "float32",
            quantized.exemptions.get(name, ""),
        )
        for name in job.weights(quantized.source)
    )
    steps, warnings = [], []
    if quantized.layers:
        change, accuracy = job.assess(quantized.simulation())
        description = f"{len(quantized.layers)} of {len(layers)} layers in int8"
        steps = [LossyStep.assessed(QUANTISATION, description, calibration.kind, change, accuracy)]
        warnings += damage_warnings(change, accuracy, "Quantising", _REMEDY)
    else:
        reasons = "; ".join(dict.fromkeys(layer.note for layer in layers))
        warnings.append(f"No layer runs in int8, so nothing was quantised: {reasons}.")
    if quantized.layers and (sensitive := [each.name for each in layers if each.note == SENSITIVE]):
        warnings.append(
            f"{len(sensitive)} of {len(layers)} layers would change the outputs too much in int8, "
            f"and stay in float32 at a cost in speed: {some_of(sensitive, _NAMES_SHOWN)}."
        )
    summary = QuantizationSummary(
        calibration.kind,
        calibration.description,
        job.seed,
        result.seconds,
        layers,
        (*warnings, *job.data_warnings()),
    )
    return summary, steps
