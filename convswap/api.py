"""`optimize` and `prune`: from keywords to a recipe, and from that to the steps that it needs."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convswap.compiler.compiling import Compilation, plain_torch, replanned
from convswap.compiler.inventory import conv_calls
from convswap.frontend.capture.inputs import Example, example_for
from convswap.frontend.capture.tracer import with_lazy_setup
from convswap.frontend.module.wrapper import OptimizedModel, narrow_layers, plain_copy, report_of
from convswap.frontend.ultralytics import is_yolo, network_of, with_network
from convswap.models.checkpoints import read_checkpoint
from convswap.models.matching import load_weights
from convswap.recipe import Recipe
from convswap.report.public import Report
from convswap.report.steps import FFT
from convswap.search import check_precision, worth_trying
from convswap.search.costs import measure_gains
from convswap.search.precision import optimize_narrow
from convswap.search.pruning import optimize_pruned, prune_with_summary
from convswap.support.errors import InputError
from convswap.support.progress import Progress, announcer, progress_bars, silent

_EARLIER_STEPS = (
    "The model had been pruned or quantised before. Every figure here is against its weights as "
    "they are now, in float32, and no earlier narrow layer was kept: give precision for that."
)


def optimize(
    model: nn.Module,
    example_inputs: Any = None,
    *,
    shapes: Sequence[Sequence[int]] = (),
    force: str | None = None,
    rules: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    prune: float | None = None,
    calibration: Any = None,
    pattern: str | None = None,
    keep: str | Sequence[str] = (),
    prune_layers: str | Sequence[str] = (),
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    seed: int = 0,
    eval_data: Any = None,
    classes: Any = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    baseline: nn.Module | str | os.PathLike[str] | None = None,
    max_drop: float | None = None,
    compress_rate: float | None = None,
    preserve_energy: float | None = None,
    next_power2: bool | None = None,
    progress: Progress | bool | None = None,
) -> OptimizedModel[Report]:
    """A faster module that computes what `model.eval()` does. `model` is left alone.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments, and `shapes`
    lists further input shapes to plan for. `force` names an implementation to use wherever it is
    valid, and `rules` a rule file. `progress` is True for bars, False for none, or a function of
    the stage, the steps done and their total; by default a terminal or a notebook gets bars for
    long runs.

    The result is exact unless a lossy option is given: `precision`, `prune`, `pattern` or
    `max_drop`, which go with the arguments from `calibration` to `evaluate`; or FFT's
    `compress_rate` and `preserve_energy`. Its `report` says what was chosen, and what that gained
    and cost. `precision` is "int8", "bfloat16", "float16" on CUDA, or "auto" for the fastest of
    them that stays close.
    """
    with _reporter(progress) as reporter:
        recipe = Recipe(
            force=force,
            rules=rules,
            compress_rate=compress_rate,
            preserve_energy=preserve_energy,
            next_power2=next_power2,
            precision=precision,
            prune=prune,
            pattern=pattern,
            max_drop=max_drop,
            keep=keep,
            prune_layers=prune_layers,
            calibration=calibration,
            mean=mean,
            std=std,
            seed=seed,
            eval_data=eval_data,
            classes=classes,
            evaluate=evaluate,
            baseline=baseline,
            progress=reporter,
            announce=announcer() if progress is True else str,
        )
        if not is_yolo(model):
            return follow(recipe, model, example_inputs, shapes)
        network, image = network_of(model)
        if (recipe.precision or recipe.prunes) and mean is None and std is None:
            recipe = replace(recipe, mean=0.0, std=1.0)
        example = Example((image,), noise=True) if example_inputs is None else example_inputs
        return with_network(model, follow(recipe, network, example, shapes))


def follow(
    recipe: Recipe, given: nn.Module, example_inputs: Any, shapes: Sequence[Sequence[int]] = ()
) -> OptimizedModel[Report]:
    """`optimize`, for a recipe that is already made."""
    with plain_torch():
        model = plain_copy(given)
        check_precision(recipe, model)
        recipe = replace(recipe, baseline=_baseline_model(recipe.baseline, model))
        example = example_for(model, example_inputs).copy()
        model = with_lazy_setup(model, example)
        examples = [example, *map(example.resized, () if shapes is None else shapes)]
        calls = [conv_calls(model, each) for each in examples]  # a refusal comes before slow work
        earlier = [each for each in given.modules() if _has_lossy_weights(each)]
        if recipe.precision is not None:
            fast = optimize_narrow(model, examples, recipe)
        elif recipe.prunes or recipe.evaluates:
            fast = optimize_pruned(model, examples, recipe)
        elif earlier and isinstance(given, OptimizedModel) and not given.report.weights_changed:
            return replanned(model, examples, recipe, narrow_layers(given), given.report)
        else:
            fast = Compilation(model, examples, recipe, calls=calls).fast
            report = report_of(fast)
            steps = measure_gains(
                fast, [(each, model) for each in report.fft_steps()], example, recipe
            )
            plain = not steps and not report.kept_original and report.environment.dtype == "float32"
            suggestion = worth_trying(example.backend) if plain else ""
            fast.report = replace(report, steps=steps, suggestion=suggestion)
    if earlier:
        fast.report = replace(report_of(fast), warnings=(*report_of(fast).warnings, _EARLIER_STEPS))
    return fast


def prune(
    model: nn.Module,
    amount: float | None = None,
    *,
    example_inputs: Any = None,
    calibration: Any = None,
    pattern: str | None = None,
    keep: str | Iterable[str] = (),
    prune_layers: str | Iterable[str] = (),
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    seed: int = 0,
    progress: Progress | bool | None = None,
) -> nn.Module:
    """Return an `eval()` copy of `model` in which `amount` of all Conv2d weights are zero.

    The surviving weights are refitted so that the outputs change as little as possible on
    `calibration`: an image folder, a tensor, an iterable of batches, "builtin" or "none". By
    default the built-in photographs are used if they suit the model. `mean` and `std` state the
    model's normalisation where its configuration does not.

    `pattern="2:4"` in place of an amount keeps 2 weights of every 4 consecutive input channels.
    Layers whose names match a `keep` glob are left alone. The same `seed` gives the same result.
    `prune_layers` names the kinds of layer to prune, among "conv2d", "conv1d" and "linear".
    """
    if amount is None and pattern is None:
        raise InputError("say how much to prune: an amount such as 0.5, or a pattern")
    with _reporter(progress) as reporter:
        recipe = Recipe(
            prune=amount,
            pattern=pattern,
            keep=keep,
            prune_layers=prune_layers,
            calibration=calibration,
            mean=mean,
            std=std,
            seed=seed,
            progress=reporter,
        )
        pruned, summary = prune_with_summary(model, recipe, example_inputs)
    for message in summary.warnings:
        warnings.warn(message, stacklevel=2)
    return pruned


def _baseline_model(given: Any, model: nn.Module) -> nn.Module | None:
    if not isinstance(given, str | os.PathLike):
        return None if given is None else plain_copy(given)
    twin, checkpoint = plain_copy(model), read_checkpoint(Path(given).expanduser())
    try:
        load_weights(twin, checkpoint)
    except InputError as error:
        raise InputError(f"the baseline {given} does not fit the model: {error}") from None
    if list(map(torch.Tensor.size, twin.parameters())) != [p.shape for p in model.parameters()]:
        raise InputError(f"the baseline {given} has another number of classes than the model")
    return twin


def _has_lossy_weights(module: nn.Module) -> bool:
    if not isinstance(module, OptimizedModel):
        return False
    report = module.report
    return report is not None and any(step.kind != FFT for step in report.steps)


def _reporter(progress: Progress | bool | None) -> contextlib.AbstractContextManager[Progress]:
    if progress is True or progress is None:
        return progress_bars(unasked=progress is None)
    if progress and not callable(progress):
        raise InputError(f"progress must be True or a function, got {progress!r}")
    return contextlib.nullcontext(progress or silent)
