"""Pruning from the caller's arguments to the pruned model and its summary."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import nn

from convswap.compress.analysis.damage import damage_warnings
from convswap.compress.analysis.judges import UNCHANGED, Verdict
from convswap.compress.analysis.layers import NamedConv, sparsity
from convswap.compress.analysis.search import Searcher, first_error
from convswap.compress.analysis.stopwatch import Stopwatch
from convswap.compress.analysis.summary import (
    PrunedLayer,
    PruningSummary,
)
from convswap.compress.analysis.walk import Onlooker
from convswap.compress.job import CompressionJob, open_job
from convswap.compress.prune.costs import FLOAT_COSTS, KernelCosts
from convswap.compress.prune.masks import Pattern
from convswap.compress.prune.menus import sparsity_menus
from convswap.compress.prune.pruner import Pruner
from convswap.compress.prune.request import PruningRequest
from convswap.support.errors import InputError
from convswap.support.progress import Progress

_MOST_FOR_BUILTIN = 0.6
_REMEDY = "Prune less, or calibrate on more images like the real ones."


class FollowingStep(Stopwatch, Protocol):
    """A lossy step after pruning. A search weighs and times its candidates as that leaves them."""

    kernels: KernelCosts
    unpruned: Verdict  # on this step alone

    def new_onlooker(self, model: nn.Module) -> Onlooker:
        """For a walk through `model`. The step's next input comes from that walk."""

    def __call__(self, pruned: nn.Module) -> nn.Module: ...

    def choose(self, result: nn.Module, verdict: Verdict) -> nn.Module:
        """Take note of the search's winner, and give the pruned model that it came from."""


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
    progress: Progress | None = None,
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
    pruned, summary = prune_with_summary(
        model,
        amount,
        example_inputs=example_inputs,
        calibration=calibration,
        pattern=pattern,
        keep=keep,
        prune_layers=prune_layers,
        mean=mean,
        std=std,
        seed=seed,
        progress=progress,
    )
    for message in summary.warnings:
        warnings.warn(message, stacklevel=2)
    return pruned


def prune_with_summary(
    model: nn.Module, amount: float | None = None, **options: Any
) -> tuple[nn.Module, PruningSummary]:
    """`prune`, with evaluation and the search. The options are the fields of `PruningRequest`."""
    request = PruningRequest(amount=amount, **options)
    with open_job(model, request) as job:
        return prune_original(job, request)


def prune_original(
    job: CompressionJob, request: PruningRequest, following: FollowingStep | None = None
) -> tuple[nn.Module, PruningSummary]:
    """A pruned copy of the job's model, or that itself if nothing changes."""
    goal, layers = request.goal(), job.layers(job.original)
    amount = goal.sparsity if isinstance(goal, Pattern) else goal
    if isinstance(goal, Pattern):
        _exempt_misfits(layers, goal)
    idle = request.max_drop is None and _has_enough_zeros(job, goal)
    if idle and request.precision is None:
        job.skip_default_calibration()
    kernels = following.kernels if following else FLOAT_COSTS
    pruner = Pruner(job, layers, kernels, following.new_onlooker if following else None)
    _ = job.user_measure  # its mistakes show before the slow work
    notes, verdict, search = [], None, None
    if idle and amount and sparsity(layers) > amount + 0.005:
        notes.append(f"{sparsity(layers):.1%} of the weights were zero already; they stay so.")

    start = time.perf_counter()
    if request.max_drop is None:
        pruned = pruner.prune(goal)
    else:
        assert request.stopwatch is not None
        judge = job.judge(float(request.max_drop))
        pruner.expect_error(first_error(judge))
        free = [layer for layer in layers if not layer.exemption]
        stopwatch, finish = following or request.stopwatch, following or (lambda model: model)
        menus = sparsity_menus(job.original, free, pruner.errors(), stopwatch, kernels)
        searcher = Searcher(
            finish(job.original),
            menus,
            lambda *how: finish(pruner.candidate(*how)),
            lambda model: sparsity(job.layers(model)),
            judge,
            stopwatch,
            following.unpruned if following else UNCHANGED,
        )
        chosen, search = searcher.run()
        pruned, amount = job.original, sparsity(layers)
        if chosen and chosen.model is not None:
            pruned, amount, verdict = chosen.model, chosen.amount, chosen.verdict
            if following:  # the summary is of pruning alone
                pruned, verdict = following.choose(chosen.model, chosen.verdict), None
        notes += searcher.warnings
    seconds = time.perf_counter() - start

    change, accuracy = job.assess(pruned, verdict)
    if not idle:
        notes += _method_warnings(job, pruner, amount)
    after = job.layers(pruned)
    return pruned, PruningSummary(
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
        kinds=" and ".join(job.chosen_kinds) or "conv",
        warnings=(
            *damage_warnings(change, accuracy, "Pruning", _REMEDY),
            *job.data_warnings(calibrated=not idle),
            *notes,
        ),
    )


def _has_enough_zeros(job: CompressionJob, goal: float | Pattern) -> bool:
    return not isinstance(goal, Pattern) and sparsity(job.layers(job.original)) >= goal


def _method_warnings(job: CompressionJob, pruner: Pruner, amount: float) -> list[str]:
    found = []
    if job.calibration.batches and (unobserved := pruner.unobserved()):
        found.append(
            f"Layers that did not run, or that transform their weights first, were pruned by "
            f"magnitude alone: {', '.join(unobserved[:3])}{', ...' * (len(unobserved) > 3)}"
        )
    unmeasured = not (job.evaluation or job.user_measure)
    if unmeasured and job.calibration.kind == "builtin" and amount > _MOST_FOR_BUILTIN:
        found.append(
            f"The built-in photographs are too few for pruning beyond {_MOST_FOR_BUILTIN:.0%}, "
            "so accuracy has probably suffered. Give --calibration and --eval."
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
