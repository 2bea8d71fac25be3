"""One model and its calibration data, ready to be pruned by any amount."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from convswap.compress.analysis import sensitivity
from convswap.compress.analysis.layers import Layer
from convswap.compress.analysis.network import Network
from convswap.compress.analysis.sweep import Sweep
from convswap.compress.data.batches import Signature
from convswap.compress.data.calibration import Calibration
from convswap.compress.prune import budget
from convswap.compress.prune.masks import Pattern, Quota
from convswap.compress.prune.refinement import refine
from convswap.compress.prune.refit import Refit, by_magnitude, scarcity
from convswap.compress.prune.solver import Effort
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError
from convswap.support.progress import Progress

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
    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        signature: Signature,
        calibration: Calibration,
        seed: int,
        progress: Progress,
    ) -> None:
        self._model, self._layers, self._calibration = model, layers, calibration
        self._seed, self._progress, self._signature = seed, progress, signature
        self._effort = BUILTIN_EFFORT if calibration.kind == "builtin" else FULL_EFFORT
        first = calibration.batches[0]() if calibration.batches else signature.example
        self.network = Network(model, first)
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
        return [layer.name for layer in self._layers if not layer.note and not self._calls(layer)]

    def most(self) -> float:
        """The amount at which every layer that may be pruned is empty."""
        zeros = sum(layer.zeros if layer.note else layer.weights for layer in self._layers)
        return zeros / sum(layer.weights for layer in self._layers)

    def prune(self, goal: float | Pattern) -> nn.Module:
        free = [layer for layer in self._layers if not layer.note]
        quotas: dict[str, Quota]
        if isinstance(goal, Pattern):
            quotas = {layer.name: goal for layer in free}
        else:
            quotas = dict(self._divide(goal, free))
        pruned = plain_copy(self._model)
        replaced = self._sweep(quotas) if quotas else {}
        amount = goal.sparsity if isinstance(goal, Pattern) else goal
        if replaced and amount >= _REFINED_FROM and self._effort is FULL_EFFORT:
            refined = self._refine(free, replaced, amount)
            replaced |= refined
            if refined:
                self._refined.add(amount)
        tensors = _tensors(pruned)
        for name, tensor in _tensors(self.network.model).items():
            if id(tensor) in replaced:
                tensors[name].copy_(replaced[id(tensor)])
        return pruned

    def _divide(self, amount: float, free: Sequence[Layer]) -> dict[str, int]:
        """The zeros for each layer, or nothing if the model has enough."""
        zeros = math.ceil(round(amount * sum(layer.weights for layer in self._layers), 6))
        if zeros <= sum(layer.zeros for layer in self._layers):
            return {}
        if amount >= self.most():
            raise InputError(
                f"cannot prune {amount:.1%} of the weights: even emptying every layer that is "
                f"not kept reaches only {self.most():.1%}"
            )
        zeros -= sum(layer.zeros for layer in self._layers if layer.note)
        # Zeros would look free in a layer that was not seen to run, so it takes just its share.
        share = zeros / sum(layer.weights for layer in free)
        seen = [layer for layer in free if self._calls(layer)]
        spare = zeros - sum(layer.zeros for layer in free)
        quotas = {}
        for layer in free:
            if seen and not self._calls(layer):
                extra = min(max(math.ceil(share * layer.weights) - layer.zeros, 0), spare)
                quotas[layer.name], spare = layer.zeros + extra, spare - extra
        claims = [self._claim(layer) for layer in seen or free]
        counts = budget.divide(claims, zeros - sum(quotas.values()))
        return quotas | {c.layer.name: count for c, count in zip(claims, counts, strict=True)}

    def _claim(self, layer: Layer) -> budget.Claim:
        pixels, errors = self._pixels(layer), self._sensitivities[layer.name].errors
        if self._calibration.batches and pixels:
            # A layer fitted on few pixels does worse on other images than its own suggest.
            shortage = scarcity(layer.conv.out_channels, self._calibration.images * sum(pixels))
            errors = errors * math.sqrt(1 + min(shortage, _MOST_SCARCITY))
        return budget.Claim(layer, pixels, errors)

    def _sweep(self, quotas: dict[str, Quota]) -> dict[int, Tensor]:
        network, sensitivities = self.network, self._sensitivities
        sweep = Sweep(network, self._calibration.batches)
        generator = torch.Generator().manual_seed(self._seed)
        in_order = sorted(
            (layer for layer in self._layers if layer.name in quotas), key=self._calls
        )
        for done, layer in enumerate(in_order):
            self._progress("Pruning", done, len(in_order))
            weight, quota = network.weight(layer.name), quotas[layer.name]
            if quota == layer.zeros and (not sweep.replaced or not self._calibration.batches):
                continue  # nothing to remove, and no earlier error to make up for
            if self._calibration.batches and self._calls(layer):
                images = self._calibration.images
                refit = Refit(sweep, network.tape, weight, self._effort, images, generator)
                refit.prune(quota, sensitivities[layer.name])
            else:
                sweep.replaced[id(weight)] = by_magnitude(weight, quota, sensitivities[layer.name])
        self._progress("Pruning", len(in_order), len(in_order))
        return sweep.replaced

    def _refine(
        self, free: Sequence[Layer], replaced: dict[int, Tensor], amount: float
    ) -> dict[int, Tensor]:
        weights = [self.network.weight(layer.name) for layer in free]
        generator = torch.Generator().manual_seed(self._seed)
        return refine(
            self.network,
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
        free = {layer.name: layer for layer in self._layers if not layer.note}
        count = math.ceil(self._effort.sensitivity_images / self._signature.batch_size)
        batches = self._calibration.batches[:count]
        done = itertools.count(1)
        measured = sensitivity.measure(
            self.network,
            list(free),
            batches,
            self._seed,
            lambda: self._progress("Measuring sensitivity", next(done), len(batches)),
        )
        return {
            name: measured.get(name)
            or sensitivity.from_weights(self.network.weight(name), layer.conv.groups)
            for name, layer in free.items()
        }

    def _calls(self, layer: Layer) -> list[int]:
        return self.network.tape.calls(self.network.weight(layer.name))

    def _pixels(self, layer: Layer) -> list[float]:
        tape = self.network.tape
        outputs = [tape.steps[position].results[0] for position in self._calls(layer)]
        return [tape.shapes[slot][2:].numel() for slot in outputs if slot]


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))
