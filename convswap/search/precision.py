"""From a float model to the fastest of its narrow forms and its exact one."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from convswap.compiler.compiling import Compilation
from convswap.compiler.timing import measurably_faster, settled, time_against_baselines, time_models
from convswap.compress.compressed import CompressedModel
from convswap.compress.job import CompressionJob, open_job
from convswap.compress.quantize.quantizer import TOO_COARSE
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.ir.plan import LayerDecision
from convswap.recipe import Recipe
from convswap.report.public import Report
from convswap.report.steps import (
    QUANTISATION,
    Accuracy,
    Alternative,
    LayerPrecision,
    LossyStep,
    OutputChange,
    PruningSummary,
    QuantizationSummary,
    pruning_steps,
)
from convswap.runtime.runner import building_at_once, clamping
from convswap.search import precisions_to_try
from convswap.search.candidates import Candidates, on_plan_of
from convswap.search.costs import damage_warnings, example_cost, measure_gains
from convswap.search.evaluator import Evaluator
from convswap.search.half import half_within_loss, in_half, weights_named
from convswap.search.int8 import Int8Step
from convswap.search.loop import judge_for
from convswap.search.pruning import prune_original, pruning_goal
from convswap.support.errors import some_of

_REMEDY = "Calibrate on images like the real ones, or keep the layers that matter in float32."
_NAMES_SHOWN = 3
_MUCH = 0.01  # of the arithmetic
_IN_FLOAT32 = "in float32"


@dataclass
class _Form:
    """The model in one precision, after its slow layers have gone back to float32."""

    precision: str
    quantized: CompressedModel
    fast: OptimizedModel
    wide: Compilation  # the same weights before rounding
    seconds: float  # that rounding took
    # `_compare` fills these in, if any layer is narrow.
    native: nn.Module | None = None  # a spare copy on its kernels
    change: OutputChange | None = None
    accuracy: Accuracy | None = None


def optimize_narrow(
    model: nn.Module, examples: Sequence[Example], recipe: Recipe
) -> OptimizedModel:
    candidates = Candidates(examples, recipe)
    precisions = precisions_to_try(str(recipe.precision), examples[0].backend)
    with open_job(model, recipe, examples[0]) as job:
        evaluator = Evaluator(job, candidates.run)
        if "int8" not in precisions and not recipe.prunes:
            job.make_calibration_optional()
        # Mistakes in these show before the slow work.
        _ = pruning_goal(recipe), job.calibration, evaluator.user_measure
        if len(precisions) > 1 or recipe.prunes:
            job.make_evaluation_repeatable()
        forms, pruning = _forms(evaluator, precisions, candidates)
        exact = candidates.baseline(job.original)
        chosen, alternatives = _compare(evaluator, forms, exact, candidates)
        summary, steps = _describe(job, chosen)
    if pruning and chosen.quantized.source is job.original and chosen is not forms[0]:
        pruning = None  # an unpruned form beat what the search found
    starts = [(each, exact) for each in pruning_steps(pruning)]
    starts += [(each, chosen.wide.fast) for each in steps]
    fast = chosen.fast
    measured = measure_gains(fast, starts, examples[0], recipe)
    fast.report = replace(
        _with_times_before(fast.report, chosen.wide.fast.report),
        pruning=pruning,
        quantization=summary,
        steps=measured,
        alternatives=alternatives,
    )
    return fast


def _with_times_before(report: Report, wide: Report) -> Report:
    """PyTorch has no time in the narrow precision, so each layer takes its time from `wide`."""
    rows = itertools.chain(wide.layers, *(size.layers for size in wide.other_sizes))
    before = {(row.name, row.input_shape): row.torch_seconds for row in rows}

    def timed(size: Any) -> Any:
        own = (
            replace(r, wide_torch_seconds=before.get((r.name, r.input_shape))) for r in size.layers
        )
        return replace(size, layers=tuple(own))

    return replace(timed(report), other_sizes=tuple(map(timed, report.other_sizes)))


def _forms(
    evaluator: Evaluator, precisions: list[str], candidates: Candidates
) -> tuple[list[_Form], PruningSummary | None]:
    """Each is within the limit that was asked for. The first follows from any pruning."""
    job, recipe, pruning, forms = evaluator.job, evaluator.job.recipe, None, []
    original = candidates.compiled(evaluator.original, _IN_FLOAT32, every_size=not recipe.prunes)
    int8 = Int8Step(job, original) if "int8" in precisions else None
    judge = None if recipe.max_drop is None else judge_for(evaluator, recipe.max_drop)
    unpruned = int8.within_loss(judge) if int8 and judge else None
    result, following = evaluator.original, int8 if unpruned or not judge else None
    if recipe.prunes:
        result, pruning = prune_original(evaluator, candidates, following, judge, unpruned)
    wide = candidates.compiled(CompressedModel.in_float(result.source), _IN_FLOAT32)
    halves = [each for each in precisions if each != "int8"]
    if int8:
        result = result if recipe.prunes and following else int8.quantize(result.source)
        if halves and judge is None:  # else it has been confirmed as it is
            result = int8.with_half_rest(result)
        forms.append(_fastest("int8", result, wide, candidates, int8.seconds))
    # A search leaves no room for more, so half precision also stands without its pruning.
    starts = [wide] if judge is None or not int8 else []
    if judge and halves and (int8 or result.source is not job.original):
        starts.append(candidates.compiled(evaluator.original, _IN_FLOAT32))
    for start, precision in itertools.product(starts, halves):
        began = time.perf_counter()
        if judge:
            half = half_within_loss(job, start, precision, judge)
        else:
            half = in_half(job, start, precision)
        forms.append(_fastest(precision, half, start, candidates, time.perf_counter() - began))
    return forms, pruning


def _fastest(
    precision: str,
    quantized: CompressedModel,
    wide: Compilation,
    candidates: Candidates,
    seconds: float,
) -> _Form:
    """Layers that gain nothing go back to float32, and all do if the whole gains nothing."""
    while quantized.layers:
        narrow = candidates.compiled(quantized)
        slow = no_faster_when_narrow(_decisions(wide), _decisions(narrow))
        slow -= {d.weight_name for d in _decisions(narrow) if candidates.recipe.insists_on(d)}
        if slow:
            names = weights_named(wide.model, slow)
            mixed = quantized.without(names, f"{precision} is no faster there")
            if not _refuted(slow, narrow, mixed, candidates):
                quantized = mixed
                continue
        if not (reason := narrow.fast.report.kept_original):
            insisted = candidates.recipe.force is not None or narrow.plan.pinned
            if insisted or _faster(narrow.fast, wide.fast, candidates.examples):
                return _Form(precision, quantized, narrow.fast, wide, seconds)
            reason = f"the model as a whole was no faster in {precision}"
        quantized = quantized.without(quantized.layers, reason)
    return _Form(precision, quantized, wide.fast, wide, seconds)


def _refuted(
    slow: set[str], narrow: Compilation, mixed: CompressedModel, candidates: Candidates
) -> bool:
    """A layer's own timing may have been disturbed, so where much is at stake both models run."""
    decisions = _decisions(narrow)
    doubted = [each for each in decisions if each.weight_name in slow]
    if not mixed.layers or any(
        each.spec.narrow and each.choice.method == "eager" for each in doubted
    ):
        return False
    at_stake, whole = (sum(d.spec.multiply_adds for d in each) for each in (doubted, decisions))
    return at_stake >= _MUCH * whole and _faster(
        narrow.fast, candidates.compiled(mixed).fast, candidates.examples
    )


def _faster(fast: nn.Module, exact: nn.Module, examples: Sequence[Example]) -> bool:
    measures = [partial(time_against_baselines, fast, exact, None, each, None) for each in examples]
    return measurably_faster([settled(measure(), measure) for measure in measures])


def _decisions(swap: Compilation) -> list[LayerDecision]:
    return [decision for decisions in swap.plan.decisions for decision in decisions]


def _compare(
    evaluator: Evaluator, forms: Sequence[_Form], exact: nn.Module, candidates: Candidates
) -> tuple[_Form, tuple[Alternative, ...]]:
    """The fastest form, and every form's time and cost."""
    models = {str(number): each for number, each in enumerate([exact, *(f.fast for f in forms)])}
    job, (base, *times) = evaluator.job, time_models(models, candidates.examples[0]).values()
    gains = [each.speedup_over(base).median for each in times]
    best = gains.index(max(gains))
    changed = [bool(f.quantized.layers) or f.quantized.source is not job.original for f in forms]
    rows = [Alternative("float32", "exact", base.median, 1.0, chosen=not changed[best])]
    for number, (form, gain) in enumerate(zip(forms, gains, strict=True)):
        quantized = form.quantized
        if quantized.layers:
            description = _layers_in(quantized)
            form.native = on_plan_of(candidates.compiled(quantized), quantized)
            with building_at_once(), clamping(False):
                form.change, form.accuracy = evaluator.assess(quantized, native=form.native)
        else:
            description = f"not used: {_reasons(quantized)}"
        description += ", pruned" * (quantized.source is not job.original)
        row = Alternative(form.precision, description, None, None, form.change, form.accuracy)
        if changed[number]:
            row = replace(row, seconds=base.median / gain, gain=gain, chosen=number == best)
        rows.append(row)
    return forms[best], tuple(rows)


def _layers_in(quantized: CompressedModel) -> str:
    counts = Counter(layer.precision for layer in quantized.layers.values()).most_common()
    total = len(quantized.layers.keys() | quantized.exemptions.keys())
    (precision, count), *others = counts
    return f"{count} of {total} layers in {precision}" + "".join(
        f" and {n} in {p}" for p, n in others
    )


def _reasons(quantized: CompressedModel) -> str:
    return "; ".join(dict.fromkeys(quantized.exemptions.values()))


def _describe(job: CompressionJob, form: _Form) -> tuple[QuantizationSummary, list[LossyStep]]:
    """The form's summary and its step. There is no step if every layer is in float32."""
    native, change, accuracy = form.native, form.change, form.accuracy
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


# A float32 layer among narrow ones also has its input and output converted, at about this rate.
_CONVERTED_PER_SECOND = 4e9


def no_faster_when_narrow(
    in_float: Iterable[LayerDecision], in_narrow: Iterable[LayerDecision]
) -> set[str]:
    """The names of their weights. Both arguments are decisions for the same calls."""
    saved: dict[str, float] = defaultdict(float)
    by_call = {(each.name, each.spec.in_shape): each for each in in_float}
    for narrow in in_narrow:
        if narrow.spec.narrow is None or not (
            wide := by_call.get((narrow.name, narrow.spec.in_shape))
        ):
            continue
        if narrow.seconds is None or narrow.choice.method == "eager":
            saved[narrow.weight_name] = -float("inf")
        elif wide.seconds is not None:
            types = (*narrow.spec.narrow.inputs, narrow.spec.narrow.output)
            converted = narrow.spec.batch * sum(t.shape[0] * t.pixels for t in types)
            conversion = converted / _CONVERTED_PER_SECOND
            saved[narrow.weight_name] += wide.seconds + conversion - narrow.seconds
    return {name for name, seconds in saved.items() if seconds <= 0}
