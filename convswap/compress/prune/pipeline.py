"""Pruning from the caller's arguments to the pruned model and its summary."""

from __future__ import annotations

import dataclasses
import os
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convswap.compress.analysis.comparison import Comparison
from convswap.compress.analysis.damage import damage_warnings
from convswap.compress.analysis.evaluation import EvaluationData, UserMeasure
from convswap.compress.analysis.layers import Layer, find_layers, ordinary_copy, sparsity
from convswap.compress.analysis.summary import (
    Accuracy,
    OutputChange,
    PrunedLayer,
    PruningSummary,
    Score,
)
from convswap.compress.data.batches import Batch, Signature
from convswap.compress.data.calibration import Calibration, no_calibration, open_calibration
from convswap.compress.data.preprocessing import find_preprocessing
from convswap.compress.prune.masks import Pattern
from convswap.compress.prune.pruner import Pruner
from convswap.compress.prune.request import Request
from convswap.compress.prune.search import Searcher
from convswap.frontend.capture.inputs import example_for
from convswap.support.errors import InputError
from convswap.support.progress import Progress, silent

_MOST_FOR_BUILTIN = 0.6


def prune(
    model: nn.Module,
    amount: float | None = None,
    *,
    example_inputs: Any = None,
    calibration: Any = None,
    pattern: str | None = None,
    keep: str | Iterable[str] = (),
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
    """
    pruned, summary = prune_with_summary(
        model,
        amount,
        example_inputs=example_inputs,
        calibration=calibration,
        pattern=pattern,
        keep=keep,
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
    """`prune`, with evaluation and the search. The options are the fields of `Request`."""
    request = Request(amount=amount, **options)
    with ExitStack() as cleanup:
        cleanup.enter_context(torch.inference_mode(False))
        cleanup.enter_context(torch.no_grad())
        for device in ("cpu", "cuda"):
            cleanup.enter_context(torch.autocast(device, enabled=False))
        # The seed also fixes the order of a shuffling DataLoader.
        cleanup.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(int(request.seed))
        return _Job(model, request, cleanup).run()


class _Job:
    def __init__(self, model: nn.Module, request: Request, cleanup: ExitStack) -> None:
        self._request, self._goal = request, request.goal()
        self._original = original = ordinary_copy(model)
        self._layers = find_layers(original, request.globs())
        self._warnings: list[str] = []
        if isinstance(self._goal, Pattern):
            _exempt_misfits(self._layers, self._goal)
        example = example_for(original, request.example_inputs)
        signature = Signature(Batch(example.args, example.kwargs), original)
        preprocessing = find_preprocessing(original, example.image.shape, request.mean, request.std)
        progress, seed = request.progress or silent, int(request.seed)

        self._data = self._measure = None
        if request.eval_data is not None:
            self._data = EvaluationData(
                request.eval_data, request.classes, original, signature, preprocessing, progress
            )
            if request.max_drop is not None:
                self._data.make_repeatable(cleanup)
        self._idle = request.max_drop is None and self._already_pruned()
        self._calibration: Calibration = no_calibration(signature)
        if not self._idle or request.calibration is not None:
            source = request.calibration
            self._calibration = open_calibration(source, signature, preprocessing, seed, cleanup)
        self._pruner = Pruner(original, self._layers, signature, self._calibration, seed, progress)
        if request.evaluate is not None:
            self._measure = UserMeasure(request.evaluate, original)

    def run(self) -> tuple[nn.Module, PruningSummary]:
        request, goal, start = self._request, self._goal, time.perf_counter()
        amount = goal.sparsity if isinstance(goal, Pattern) else goal
        score = search = None
        if request.max_drop is None:
            pruned = self._pruner.prune(goal)
        else:
            assert request.latency is not None
            searcher = Searcher(
                self._original, float(request.max_drop), self._data, self._measure, request.latency
            )
            chosen, search = searcher.run(self._pruner)
            assert chosen.model is not None
            pruned, amount, score = chosen.model, chosen.amount, chosen.score
            self._warnings += searcher.warnings
        seconds = time.perf_counter() - start
        change, accuracy = self._assess(pruned, score)
        layers = find_layers(pruned, ())
        return pruned, PruningSummary(
            amount=amount,
            sparsity=sparsity(layers),
            pattern=str(goal) if isinstance(goal, Pattern) else None,
            method="none" if self._idle else self._pruner.method(amount),
            calibration=self._calibration.kind,
            calibration_description=self._calibration.description,
            calibration_images=self._calibration.images,
            seed=int(request.seed),
            seconds=seconds,
            layers=tuple(
                PrunedLayer(layer.name, layer.weights, sparsity([layer]), before.note)
                for layer, before in zip(layers, self._layers, strict=True)
            ),
            change=change,
            accuracy=accuracy,
            search=search,
            warnings=(*damage_warnings(change, accuracy), *self._other_warnings(amount)),
        )

    def _already_pruned(self) -> bool:
        present = sparsity(self._layers)
        if isinstance(self._goal, Pattern) or present < self._goal:
            return False
        if self._goal and present > self._goal + 0.005:
            self._warnings.append(f"{present:.1%} of the weights were zero already; they stay so.")
        return True

    def _assess(
        self, pruned: nn.Module, score: Score | None
    ) -> tuple[OutputChange, Accuracy | None]:
        comparison, accuracy = Comparison(self._original, pruned), None
        if self._data:
            accuracy = comparison.add(self._data.batches()).accuracy(self._data.description)
            change = comparison.change("evaluation inputs")
        else:
            comparison.add(load() for load in self._calibration.checks)
            change = comparison.change(self._calibration.checks_description)
        if self._measure:
            accuracy = accuracy or Accuracy("the caller's evaluate function", 0)
            accuracy = dataclasses.replace(accuracy, score=score or self._measure.score(pruned))
        return change, accuracy

    def _other_warnings(self, amount: float) -> list[str]:
        found = self._warnings + (self._data.warnings() if self._data else [])
        if self._idle:
            return found
        unobserved = self._pruner.unobserved() if self._calibration.batches else []
        if unobserved:
            found.append(
                f"Layers that did not run, or that transform their weights first, were pruned by "
                f"magnitude alone: {', '.join(unobserved[:3])}{', ...' * (len(unobserved) > 3)}"
            )
        unmeasured = not (self._data or self._measure)
        if unmeasured and self._calibration.kind == "builtin" and amount > _MOST_FOR_BUILTIN:
            found.append(
                f"The built-in photographs are too few for pruning beyond {_MOST_FOR_BUILTIN:.0%}, "
                "so accuracy has probably suffered. Give --calibration and --eval."
            )
        if self._data and _same_data(self._request.calibration, self._request.eval_data):
            found.append("The evaluation data is the calibration data, which flatters the result.")
        return self._calibration.warnings + found


def _exempt_misfits(layers: Sequence[Layer], pattern: Pattern) -> None:
    for layer in layers:
        if not layer.note and layer.conv.weight.shape[1] % pattern.block:
            layer.note = f"its input channels per group are not a multiple of {pattern.block}"
    if all(layer.note for layer in layers):
        raise InputError(
            f"no layer can take the pattern {pattern}: each is kept, or its input channels per "
            f"group are not a multiple of {pattern.block}"
        )


def _same_data(first: Any, second: Any) -> bool:
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
    return first is second
