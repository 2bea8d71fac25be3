"""One model and its calibration data, ready to be pruned by any amount."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from convswap.compress.analysis import sensitivity
from convswap.compress.analysis.layers import NamedConv
from convswap.compress.analysis.walk import LayerWalk
from convswap.compress.job import CompressionJob
from convswap.compress.prune import budget
from convswap.compress.prune.masks import Pattern, Quota
from convswap.compress.prune.refinement import refine
from convswap.compress.prune.refit import Refit, by_magnitude, scarcity
from convswap.compress.prune.solver import Effort
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError

# A few photographs from another domain deserve little trust, and the default has to be quick.
BUILTIN_EFFORT = Effort(
    images=64,
    sensitivity_images=16,
    least_samples=8192,
    samples_per_tap=4,
    damping=0.05,
    scarcity_damping=0.3,
    iterations=6,
)
FULL_EFFORT = Effort(
    images=640,
    sensitivity_images=32,
    least_samples=16384,
    samples_per_tap=24,
    damping=0.02,
    scarcity_damping=0.4,
    iterations=16,
)
_MOST_SCARCITY = 20  # however few its pixels, a layer can still be pruned by magnitude
_REFINED_FROM = 0.6  # below this sparsity there is too little to regain for the time it takes


class Pruner:
    def __init__(self, job: CompressionJob, layers: Sequence[NamedConv]) -> None:
        self._model, self._layers, self._calibration = job.original, layers, job.calibration
        self._seed, self._progress, self._signature = job.seed, job.progress, job.signature
        self._effort = BUILTIN_EFFORT if job.calibration.kind == "builtin" else FULL_EFFORT
        self._recorded = job.record(job.original)
        self._refined: set[float] = set()  # the amounts whose refinement was kept

    def method(self, amount: float) -> str:
        """How the model was pruned by this amount."""
        if not self._calibration.batches:
            return "magnitude"
        if amount in self._refined:
            return "layer-wise reconstruction, statistics matching and refinement"
        return "layer-wise reconstruction and statistics matching"

    def unobserved(self) -> list[str]:
        """Layers that the model never convolves with as they are, so that data cannot help."""
        return [
            layer.name
            for layer in self._layers
            if not layer.exemption and not self._positions(layer)
        ]

    def most(self) -> float:
        """The amount at which every layer that may be pruned is empty."""
        zeros = sum(layer.zeros if layer.exemption else layer.size for layer in self._layers)
        return zeros / sum(layer.size for layer in self._layers)

    def prune(self, goal: float | Pattern) -> nn.Module:
        free = [layer for layer in self._layers if not layer.exemption]
        quotas: dict[str, Quota]
        if isinstance(goal, Pattern):
            quotas = {layer.name: goal for layer in free}
        else:
            quotas = dict(self._divide(goal, free))
        pruned = plain_copy(self._model)
        replaced = self._walk(quotas) if quotas else {}
        amount = goal.sparsity if isinstance(goal, Pattern) else goal
        if replaced and amount >= _REFINED_FROM and self._effort is FULL_EFFORT:
            refined = self._refine(free, replaced, amount)
            replaced |= refined
            if refined:
                self._refined.add(amount)
        self._recorded.write(replaced, pruned)
        return pruned

    def _divide(self, amount: float, free: Sequence[NamedConv]) -> dict[str, int]:
        """The zeros for each layer, or nothing if the model has enough."""
        zeros = math.ceil(round(amount * sum(layer.size for layer in self._layers), 6))
        if zeros <= sum(layer.zeros for layer in self._layers):
            return {}
        if amount >= self.most():
            raise InputError(
                f"cannot prune {amount:.1%} of the weights: even emptying every layer that is "
                f"not kept reaches only {self.most():.1%}"
            )
        zeros -= sum(layer.zeros for layer in self._layers if layer.exemption)
        # Zeros would look free in a layer that was not seen to run, so it takes just its share.
        share = zeros / sum(layer.size for layer in free)
        seen = [layer for layer in free if self._positions(layer)]
        spare = zeros - sum(layer.zeros for layer in free)
        quotas = {}
        for layer in free:
            if seen and not self._positions(layer):
                extra = min(max(math.ceil(share * layer.size) - layer.zeros, 0), spare)
                quotas[layer.name], spare = layer.zeros + extra, spare - extra
        tradeoffs = [self._tradeoff(layer) for layer in seen or free]
        counts = budget.divide(tradeoffs, zeros - sum(quotas.values()))
        return quotas | {t.layer.name: count for t, count in zip(tradeoffs, counts, strict=True)}

    def _tradeoff(self, layer: NamedConv) -> budget.Tradeoff:
        pixels, errors = self._pixels(layer), self._sensitivities[layer.name].errors
        if self._calibration.batches and pixels:
            # A layer fitted on few pixels does worse on other images than its own suggest.
            shortage = scarcity(layer.conv.out_channels, self._calibration.images * sum(pixels))
            errors = errors * math.sqrt(1 + min(shortage, _MOST_SCARCITY))
        return budget.Tradeoff(layer, pixels, errors)

    def _walk(self, quotas: dict[str, Quota]) -> dict[int, Tensor]:
        recorded, sensitivities = self._recorded, self._sensitivities
        walk = LayerWalk(recorded, self._calibration.batches)
        generator = torch.Generator().manual_seed(self._seed)
        in_order = sorted(
            (layer for layer in self._layers if layer.name in quotas), key=self._positions
        )
        for done, layer in enumerate(in_order):
            self._progress("Pruning", done, len(in_order))
            weight, quota = recorded.weight(layer.name), quotas[layer.name]
            if quota == layer.zeros and (not walk.replaced or not self._calibration.batches):
                continue  # nothing to remove, and no earlier error to make up for
            if self._calibration.batches and self._positions(layer):
                images = self._calibration.images
                refit = Refit(walk, recorded.tape, weight, self._effort, images, generator)
                refit.prune(quota, sensitivities[layer.name])
            else:
                walk.replaced[id(weight)] = by_magnitude(weight, quota, sensitivities[layer.name])
        self._progress("Pruning", len(in_order), len(in_order))
        return walk.replaced

    def _refine(
        self, free: Sequence[NamedConv], replaced: dict[int, Tensor], amount: float
    ) -> dict[int, Tensor]:
        weights = [self._recorded.weight(layer.name) for layer in free]
        generator = torch.Generator().manual_seed(self._seed)
        return refine(
            self._recorded,
            self._signature,
            self._calibration,
            weights,
            replaced,
            amount,
            generator,
            self._progress,
        )

    @cached_property
    def _sensitivities(self) -> dict[str, sensitivity.Sensitivity]:
        free = {layer.name: layer for layer in self._layers if not layer.exemption}
        count = math.ceil(self._effort.sensitivity_images / self._signature.batch_size)
        batches = self._calibration.batches[:count]
        done = itertools.count(1)
        measured = sensitivity.measure(
            self._recorded,
            list(free),
            batches,
            self._seed,
            lambda: self._progress("Measuring sensitivity", next(done), len(batches)),
        )
        return {
            name: measured.get(name)
            or sensitivity.from_weights(self._recorded.weight(name), layer.conv.groups)
            for name, layer in free.items()
        }

    def _positions(self, layer: NamedConv) -> list[int]:
        return self._recorded.tape.convolutions(self._recorded.weight(layer.name))

    def _pixels(self, layer: NamedConv) -> list[float]:
        tape = self._recorded.tape
        outputs = [tape.calls[position].results[0] for position in self._positions(layer)]
        return [tape.shapes[slot][2:].numel() for slot in outputs if slot]
