"""From a float model to the faster of its int8 form and its exact one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
from convswap.pipeline.borrowing import on_borrowed_plan
from convswap.pipeline.example_cost import example_cost
from convswap.pipeline.gains import measure_gains
from convswap.pipeline.int8_step import Int8Step
from convswap.pipeline.optimiser import Optimiser, Swap
from convswap.pipeline.planning import Preferences
from convswap.pipeline.significance import measurably_faster, settled
from convswap.pipeline.stopwatch import PipelineStopwatch
from convswap.pipeline.storage import weights_named
from convswap.pipeline.timing import time_against_baselines
from convswap.report.steps import QUANTISATION, LossyStep, pruning_steps
from convswap.support.suggest import some_of
from convswap.tuning.precision import no_faster_in_int8

NO_FASTER = "int8 is no faster there"
_REMEDY = "Calibrate on images like the real ones, or keep the layers that matter in float32."
_NAMES_SHOWN = 3
_MUCH = 0.01  # of the arithmetic
_IN_FLOAT32 = "in float32"


def optimize_int8(
    model: nn.Module, examples: Sequence[Example], preferences: Preferences, options: dict[str, Any]
) -> OptimizedModel:
    """`options` are the fields of `CompressionOptions`, or of `PruningRequest` to prune first."""
    optimiser = Optimiser(examples, preferences, options["progress"])
    request = CompressionOptions(**options) if "amount" not in options else None
    request = request or PruningRequest(**options, stopwatch=PipelineStopwatch(optimiser))
    with open_job(model, request) as job:
        _ = job.calibration, job.user_measure  # their mistakes show before the slow work
        model, pruning, prunes = job.original, None, isinstance(request, PruningRequest)
        original = optimiser.swap(model, label=_IN_FLOAT32, every_size=not prunes)
        step = Int8Step(job, optimiser, original.planned)
        job.runner = step.run
        if isinstance(request, PruningRequest):
            job.make_evaluation_repeatable()
            fits = request.max_drop is None or step.fit_unpruned(job.judge(float(request.max_drop)))
            model, pruning = prune_original(job, request, step if fits else None)
        wide = optimiser.swap(model, label=_IN_FLOAT32)
        fast, quantized = _fastest(step.result(model), wide, optimiser)
        summary, steps = _describe(job, step, quantized, optimiser)
    starts = [(each, optimiser.baseline(job.original)) for each in pruning_steps(pruning)]
    starts += [(each, wide.fast) for each in steps]
    measured = measure_gains(fast, starts, examples[0], preferences, job.progress)
    fast.report = replace(fast.report, pruning=pruning, quantization=summary, steps=measured)
    return fast


def _fastest(
    quantized: QuantizedModel, wide: Swap, optimiser: Optimiser
) -> tuple[OptimizedModel, QuantizedModel]:
    """Layers that gain nothing go back to float32, and all do if the whole gains nothing."""
    preferences = optimiser.preferences
    while quantized.layers:
        narrow = optimiser.swap(quantized.model, quantized.layers)
        slow = no_faster_in_int8(_decisions(wide), _decisions(narrow))
        slow -= {d.weight_name for d in _decisions(narrow) if preferences.insist_on(d)}
        if slow:
            mixed = quantized.without(weights_named(wide.planned.model, slow), NO_FASTER)
            if not _refuted(slow, narrow, mixed, optimiser):
                quantized = mixed
                continue
        if not (reason := narrow.fast.report.kept_original):
            insisted = preferences.force is not None or narrow.planned.plan.pinned
            if insisted or _faster(narrow.fast, wide.fast, optimiser.examples):
                return narrow.fast, quantized
            reason = "the model as a whole was no faster in int8"
        quantized = quantized.without(quantized.layers, reason)
    return wide.fast, quantized


def _refuted(slow: set[str], narrow: Swap, mixed: QuantizedModel, optimiser: Optimiser) -> bool:
    """A layer's own timing may have been disturbed, so where much is at stake both models run."""
    decisions = _decisions(narrow)
    doubted = [each for each in decisions if each.weight_name in slow]
    if not mixed.layers or any(each.choice.implementation == "torch" for each in doubted):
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


def _describe(
    job: CompressionJob, step: Int8Step, quantized: QuantizedModel, optimiser: Optimiser
) -> tuple[QuantizationSummary, list[LossyStep]]:
    """With one step, which is assessed here, or none if every layer is in float32."""
    calibration = job.calibration
    layers = tuple(
        LayerPrecision(
            name.removesuffix(".weight"),
            "int8" if name in quantized.layers else "float32",
            quantized.exemptions.get(name, ""),
        )
        for name in job.weights(quantized.source)
    )
    steps, warnings, example_error, mismatch = [], [], None, ""
    if quantized.layers:
        returned = optimiser.swap(quantized.model, quantized.layers).planned
        native = on_borrowed_plan(quantized.model, quantized.layers, returned)
        example_error, mismatch = example_cost(job, native)
        change, accuracy = step.assess(quantized, native)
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
        step.seconds,
        layers,
        (*warnings, *job.data_warnings()),
        example_error,
        mismatch,
    )
    return summary, steps
