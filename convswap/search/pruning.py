"""Pruning as a step of a recipe: by an amount or a pattern, or as far as a loss allows."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from convswap.compiler.compiling import Compilation
from convswap.compress.compressed import CompressedModel
from convswap.compress.job import CompressionJob, open_job
from convswap.compress.prune.budget import FLOAT_COSTS
from convswap.compress.prune.pruner import Pruner
from convswap.compress.prune.solver import Pattern
from convswap.compress.weights import NamedConv, sparsity
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.recipe import Recipe
from convswap.report.steps import PrunedLayer, PruningSummary, pruning_steps
from convswap.search.candidates import Candidates
from convswap.search.costs import damage_warnings, measure_gains
from convswap.search.evaluator import Evaluator
from convswap.search.int8 import Int8Step
from convswap.search.loop import UNCHANGED, Judge, Trial, judge_for
from convswap.search.menus import PruningSearch
from convswap.support.errors import InputError

_MOST_FOR_BUILTIN = 0.6
_REMEDY = "Prune less, or calibrate on more images like the real ones."


def pruning_goal(recipe: Recipe) -> float | Pattern:
    if recipe.pattern is None:
        return float(recipe.prune or 0)
    pattern = Pattern.parse(recipe.pattern)
    if recipe.prune is not None and abs(recipe.prune - pattern.sparsity) > 0.005:
        raise InputError(
            f"the pattern {pattern} prunes {pattern.sparsity:.3g} of a layer, "
            f"not {recipe.prune:g}; give only one of the two"
        )
    return pattern


def prune_with_summary(
    model: nn.Module, recipe: Recipe, example_inputs: Any = None, timer: Candidates | None = None
) -> tuple[nn.Module, PruningSummary]:
    """A pruned copy, evaluated in torch. Only `max_drop` needs the `timer`."""
    with open_job(model, recipe, example_inputs) as job:
        pruned, summary = prune_original(Evaluator(job), timer)
    return pruned.model, summary


def optimize_pruned(
    model: nn.Module, examples: Sequence[Example], recipe: Recipe
) -> OptimizedModel:
    """A recipe with no amount only evaluates."""
    candidates = Candidates(examples, recipe)
    with open_job(model, recipe, examples[0]) as job:
        pruned, summary = prune_original(Evaluator(job, candidates.run), candidates)
    own = (
        Compilation(pruned.model, examples, recipe)
        if recipe.options
        else candidates.compiled(pruned)
    )
    fast = own.fast
    starts = [(step, candidates.baseline(job.original)) for step in pruning_steps(summary)]
    starts += [(step, pruned.model) for step in fast.report.fft_steps()]
    steps = measure_gains(fast, starts, examples[0], recipe)
    fast.report = replace(fast.report, pruning=summary, steps=steps)
    return fast


def prune_original(
    evaluator: Evaluator,
    timer: Candidates | None,
    int8: Int8Step | None = None,
    judge: Judge | None = None,
    unpruned: Trial | None = None,
) -> tuple[CompressedModel, PruningSummary]:
    """With `int8` the result is quantised too, and a search weighs and times its models so.

    `unpruned` is what `judge` has confirmed of int8 alone. The summary is of pruning alone.
    """
    job, recipe = evaluator.job, evaluator.job.recipe
    goal, layers = pruning_goal(recipe), job.layers(job.original)
    amount = goal.sparsity if isinstance(goal, Pattern) else goal
    if isinstance(goal, Pattern):
        _exempt_misfits(layers, goal)
    idle = recipe.max_drop is None and not isinstance(goal, Pattern) and sparsity(layers) >= goal
    if idle and recipe.precision is None:
        job.skip_default_calibration()
    kernels = int8.kernels if int8 else FLOAT_COSTS
    pruner = Pruner(job, layers, kernels, int8.weights if int8 else ())
    _ = evaluator.user_measure  # its mistakes show before the slow work
    if timer and not idle:  # and so do the obstacles to an export
        timer.baseline(job.original)

    def finished(model: nn.Module) -> CompressedModel:
        if int8 is None:
            return CompressedModel.in_float(model)
        return int8.quantize(model, pruner.take_observation())

    notes, score, search, start = [], None, None, time.perf_counter()
    if idle and amount and sparsity(layers) > amount + 0.005:
        notes.append(f"{sparsity(layers):.1%} of the weights were zero already; they stay so.")
    if recipe.max_drop is None:
        pruned = pruner.prune(goal)
        seconds, result = time.perf_counter() - start, finished(pruned)
    else:
        assert timer is not None
        judge = judge or judge_for(evaluator, recipe.max_drop)
        base = (unpruned and unpruned.model) or evaluator.original
        searching = PruningSearch(
            job, pruner, judge, finished, unpruned.verdict if unpruned else UNCHANGED
        )
        chosen, search = searching.run(base, timer, kernels, notes)
        seconds, result = time.perf_counter() - start, (chosen and chosen.model) or base
        amount = sparsity(job.layers(result.source))
        score = chosen.verdict.score if chosen and not int8 else None
    change, accuracy = evaluator.assess(CompressedModel.in_float(result.source), score)
    if not idle:
        notes += _method_warnings(job, pruner, amount)
    after = job.layers(result.source)
    return result, PruningSummary(
        amount=amount,
        sparsity=sparsity(after),
        pattern=str(goal) if isinstance(goal, Pattern) else None,
        method="none" if idle else pruner.method(),
        calibration=job.calibration.kind,
        calibration_description=job.calibration.description,
        calibration_images=job.calibration.images,
        seed=job.seed,
        seconds=seconds,
        layers=tuple(
            PrunedLayer(layer.name, layer.size, sparsity([layer]), before.exemption)
            for layer, before in zip(after, layers, strict=True)
        ),
        change=change,
        accuracy=accuracy,
        search=search,
        kinds=" and ".join(recipe.layer_kinds) or "conv",
        warnings=(
            *damage_warnings(change, accuracy, "Pruning", _REMEDY),
            *job.data_warnings(calibrated=not idle),
            *notes,
        ),
    )


def _method_warnings(job: CompressionJob, pruner: Pruner, amount: float) -> list[str]:
    found = []
    if job.calibration.batches and (unobserved := pruner.unobserved()):
        found.append(
            f"Layers that did not run, or that transform their weights first, were pruned by "
            f"magnitude alone: {', '.join(unobserved[:3])}{', ...' * (len(unobserved) > 3)}"
        )
    unmeasured = not job.recipe.evaluates
    if unmeasured and job.calibration.kind == "builtin" and amount > _MOST_FOR_BUILTIN:
        found.append(
            f"The built-in photographs are too few for pruning beyond {_MOST_FOR_BUILTIN:.0%}, "
            "so accuracy has probably suffered. Give calibration and evaluation images."
        )
    return found


def _exempt_misfits(layers: Sequence[NamedConv], pattern: Pattern) -> None:
    for layer in layers:
        if not layer.exemption and layer.conv.weight.shape[1] % pattern.block:
            layer.exemption = f"its input channels per group are not a multiple of {pattern.block}"
    if all(layer.exemption for layer in layers):
        raise InputError(
            f"no layer can take the pattern {pattern}: each is kept, or its input channels per "
            f"group are not a multiple of {pattern.block}"
        )
