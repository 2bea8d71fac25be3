"""`optimize`: the pipeline from a model to a faster one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.tracer import with_lazy_setup
from convswap.frontend.module.wrapper import OptimizedModel, narrow_layers, plain_copy, report_of
from convswap.pipeline.gains import measure_gains
from convswap.pipeline.inventory import conv_calls
from convswap.pipeline.planning import Preferences
from convswap.pipeline.precision import check_precision, worth_trying
from convswap.pipeline.replanning import replanned
from convswap.pipeline.swap import plain_torch, swap_convolutions
from convswap.report.public import Report
from convswap.report.steps import FFT
from convswap.support.errors import InputError
from convswap.support.progress import Progress, silent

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
    max_drop: float | None = None,
    compress_rate: float | None = None,
    preserve_energy: float | None = None,
    next_power2: bool | None = None,
    progress: Progress | bool | None = None,
) -> OptimizedModel[Report]:
    """A faster module that computes what `model.eval()` does. `model` is left alone.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments, and `shapes`
    lists further input shapes to plan for. `force` names an implementation to use wherever it is
    valid, and `rules` a rule file. `progress` is True for bars, or a function of the stage, the
    steps done and their total.

    The result is exact unless a lossy option is given: `precision`, `prune`, `pattern` or
    `max_drop`, which go with the arguments from `calibration` to `evaluate`; or FFT's
    `compress_rate` and `preserve_energy`. Its `report` says what was chosen, and what that gained
    and cost. `precision` is "int8", "bfloat16", "float16" on CUDA, or "auto" for the fastest of
    them that stays close.
    """
    fft = {"compress_rate": compress_rate, "preserve_energy": preserve_energy}
    preferences = Preferences.checked(rules, force, **fft, next_power2=next_power2)
    prunes = not (prune is None and pattern is None and max_drop is None)
    if not prunes and precision is None and (calibration is not None or keep):
        raise InputError(
            "calibration and keep apply to pruning and precision: "
            "give prune, pattern, max_drop or precision"
        )
    if prune_layers and not prunes:
        raise InputError("prune_layers applies to pruning: give prune, pattern or max_drop")
    if precision is not None and (compress_rate, preserve_energy) != (None, None):
        raise InputError(f"{precision} has no FFT: give it or the lossy FFT options, not both")
    given = model
    with plain_torch(), _reporter(progress) as reporter:
        model = plain_copy(given)
        if precision is not None:
            check_precision(precision, model, calibration)
        example = example_for(model, example_inputs).copy()
        model = with_lazy_setup(model, example)
        examples = [example, *map(example.resized, () if shapes is None else shapes)]
        calls = [conv_calls(model, each) for each in examples]  # a refusal comes before slow work
        options: dict[str, Any] = {
            "example_inputs": example, "calibration": calibration, "keep": keep, "mean": mean,
            "std": std, "seed": seed, "eval_data": eval_data, "classes": classes,
            "evaluate": evaluate, "progress": reporter,
        }  # fmt: skip
        if prunes:
            options |= {"amount": prune, "pattern": pattern, "max_drop": max_drop}
            options["prune_layers"] = prune_layers
        earlier = [each for each in given.modules() if _has_lossy_weights(each)]
        if precision is not None:
            from convswap.pipeline.narrow import optimize_narrow

            fast = optimize_narrow(model, examples, preferences, options | {"precision": precision})
        elif prunes or eval_data is not None or evaluate is not None:
            from convswap.pipeline.pruning import optimize_pruned

            fast = optimize_pruned(model, examples, preferences, options)
        elif earlier and isinstance(given, OptimizedModel) and not given.report.weights_changed:
            return replanned(
                model, examples, preferences, reporter, narrow_layers(given), given.report
            )
        else:
            fast = swap_convolutions(model, examples, preferences, reporter, calls=calls)
            starts = [(step, model) for step in report_of(fast).fft_steps()]
            steps = measure_gains(fast, starts, example, preferences, reporter)
            report = report_of(fast)
            plain = not steps and not report.kept_original and report.environment.dtype == "float32"
            suggestion = worth_trying(example.image.device) if plain else ""
            fast.report = replace(report, steps=steps, suggestion=suggestion)
    if earlier:
        fast.report = replace(report_of(fast), warnings=(*report_of(fast).warnings, _EARLIER_STEPS))
    return fast


def _has_lossy_weights(module: nn.Module) -> bool:
    if not isinstance(module, OptimizedModel):
        return False
    report = module.report
    return report is not None and any(step.kind != FFT for step in report.steps)


def _reporter(progress: Progress | bool | None) -> contextlib.AbstractContextManager[Progress]:
    if progress is True:
        from convswap.report.progress import progress_bars

        return progress_bars()
    if progress and not callable(progress):
        raise InputError(f"progress must be True or a function, got {progress!r}")
    return contextlib.nullcontext(progress or silent)
