"""One model and its calibration data, ready to be pruned by any amount."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from convswap.compress.calibration import sensitivity
from convswap.compress.calibration.observer import Observation
from convswap.compress.calibration.walk import LayerWalk
from convswap.compress.data.sampling import leading
from convswap.compress.job import CompressionJob
from convswap.compress.prune import budget
from convswap.compress.prune.budget import KernelCosts, gains_from_zeros
from convswap.compress.prune.refinement import refine
from convswap.compress.prune.refit import LayerFit, by_magnitude, scarcity
from convswap.compress.prune.solver import Effort, Pattern, Quota
from convswap.compress.weights import NamedConv, sparsity
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError

# A few photographs from another domain deserve little trust, and the default has to be quick.
BUILTIN_EFFORT = Effort(
    images=64,
    sensitivity_images=16,
    least_samples=8192,
    samples_per_tap=4,
    most_exact_taps=1024,
    damping=0.05,
    scarcity_damping=0.3,
    iterations=6,
)
FULL_EFFORT = Effort(
    images=640,
    sensitivity_images=32,
    least_samples=16384,
    samples_per_tap=24,
    most_exact_taps=4096,
    damping=0.02,
    scarcity_damping=0.4,
    iterations=16,
)
_MOST_SCARCITY = 20  # however few its pixels, a layer can still be pruned by magnitude
# From this share of new zeros, or this squared error, bfloat16's errors are small beside pruning's.
_ROUGH_FROM, _ROUGH_FROM_ERROR = 0.45, 0.2
_REFINED_FROM = 0.6  # below this sparsity there is too little to regain for the time it takes


@dataclass
class _Solved:
    """A layer's statistics, and its latest reconstruction from them."""

    fit: LayerFit | None = None
    quota: Quota | None = None
    replaced: Mapping[int, Tensor] | None = None


class Pruner:
    def __init__(
        self,
        job: CompressionJob,
        layers: Sequence[NamedConv],
        kernels: KernelCosts,
        observed: Sequence[str] = (),
    ) -> None:
        """Each walk also gathers what quantising the `observed` weights will need."""
        self._job, self._kernels, self._observed = job, kernels, observed
        self._observation: Observation | None = None
        self._layers, self._calibration = layers, job.calibration
        self._free = [layer for layer in layers if not layer.exemption]
        self._effort = BUILTIN_EFFORT if job.calibration.kind == "builtin" else FULL_EFFORT
        self._sensitivity_data = leading(job.calibration.batches, self._effort.sensitivity_images)
        self._recorded = job.record(job.original)
        self._refined = self._timed = False
        self._solved: dict[str, _Solved] = {}

    def method(self) -> str:
        """How the latest model was pruned."""
        if not self._calibration.batches:
            return "magnitude"
        if self._refined:
            return "layer-wise reconstruction, statistics matching and refinement"
        return "layer-wise reconstruction and statistics matching"

    def take_observation(self) -> Observation | None:
        """That of the latest walk, once."""
        observation, self._observation = self._observation, None
        return observation

    def unobserved(self) -> list[str]:
        """Layers that the model never convolves with as they are, so that data cannot help."""
        return [layer.name for layer in self._free if not self._positions(layer)]

    def prune(self, goal: float | Pattern) -> nn.Module:
        amount = goal.sparsity if isinstance(goal, Pattern) else goal
        if self._calibration.batches and amount - sparsity(self._layers) >= _ROUGH_FROM:
            self._recorded.allow_rough_playback()
        quotas: Mapping[str, Quota]
        if isinstance(goal, Pattern):
            quotas = {layer.name: goal for layer in self._free}
        else:
            quotas = self._divide(goal)
        replaced = self._walk(quotas, remember=False) if quotas else {}
        refined = {}
        if replaced and amount >= _REFINED_FROM and self._effort is FULL_EFFORT:
            weights = [self._weight(layer) for layer in self._free]
            refined = refine(self._job, self._recorded, weights, replaced, amount)
        self._refined = bool(refined)
        return self._written(replaced | refined) if replaced else self._job.original

    def errors(self, expected: float) -> dict[str, np.ndarray]:
        """Each layer's error at each of LEVELS, for the layers in which zeros might pay.

        Errors are squared, over the outputs' variance. `expected` is roughly a candidate's total.
        """
        if self._calibration.batches and expected >= _ROUGH_FROM_ERROR:
            self._recorded.allow_rough_playback()
        return {
            layer.name: self._tradeoff(layer).errors / max(len(self._sensitivity_data), 1)
            for layer in self._free
            if self._positions(layer) and gains_from_zeros(layer.conv)
        }

    def candidate(self, zeros: Mapping[str, int], afresh: bool) -> nn.Module:
        """Unless `afresh`, from the last walk's statistics, solving only the layers that differ."""
        self._timed = True  # a search gives zeros only to layers that were seen to gain
        if afresh:
            return self._written(self._walk(zeros, remember=True))
        replaced: dict[int, Tensor] = {}
        for layer in self._in_order(zeros):
            solved = self._solved.setdefault(layer.name, _Solved())
            if zeros[layer.name] > layer.zeros or (replaced and solved.fit):
                replaced |= self._solve(layer, solved, zeros[layer.name])
        return self._written(replaced)

    def _written(self, replaced: Mapping[int, Tensor]) -> nn.Module:
        pruned = plain_copy(self._job.original)
        self._recorded.write(replaced, pruned)
        return pruned

    def _divide(self, amount: float) -> dict[str, int]:
        """The zeros for each layer, or nothing if the model has enough."""
        free, size = self._free, sum(layer.size for layer in self._layers)
        zeros = math.ceil(round(amount * size, 6))
        if zeros <= sum(layer.zeros for layer in self._layers):
            return {}
        kept_zeros = sum(layer.zeros for layer in self._layers if layer.exemption)
        most = (kept_zeros + sum(layer.size for layer in free)) / size
        if amount >= most:
            raise InputError(
                f"cannot prune {amount:.1%} of the weights: even emptying every layer that is "
                f"not kept reaches only {most:.1%}"
            )
        zeros -= kept_zeros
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
        pixels = self._recorded.tape.output_pixels(self._weight(layer))
        errors = self._sensitivities[layer.name].errors
        if self._calibration.batches and pixels:
            # A layer fitted on few pixels does worse on other images than its own suggest.
            shortage = scarcity(layer.conv.out_channels, self._calibration.images * sum(pixels))
            errors = errors * math.sqrt(1 + min(shortage, _MOST_SCARCITY))
        return budget.Tradeoff(layer, pixels, errors, self._kernels)

    def _walk(self, quotas: Mapping[str, Quota], remember: bool) -> dict[int, Tensor]:
        observer = None
        # A pruned model that branches on its data may not follow the original's tape.
        if self._observed and self._recorded.tape.reusable:
            observer = self._observation = Observation(self._job, self._recorded, self._observed)
        walk = LayerWalk(self._recorded, self._calibration.batches, observer)
        generator = torch.Generator().manual_seed(self._job.seed)
        self._solved = {}
        for done, layer in enumerate(self._in_order(quotas)):
            self._job.progress("Pruning", done, len(quotas))
            quota, solved = quotas[layer.name], _Solved()
            observable = self._calibration.batches and self._positions(layer)
            # A layer that takes no zeros can still make up for earlier errors.
            changes = quota != layer.zeros or (observable and walk.replaced)
            if observable and (changes or remember):
                fit = self._new_fit(layer, quota, generator)
                fit.observe(walk)
                if fit.data:
                    solved.fit = fit
                    if observer:
                        observer.adopt(fit.weight, fit.data)
                elif changes:
                    placed, measured = self._placed(layer, quota), self._sensitivities[layer.name]
                    solved = _Solved(None, quota, fit.mask(walk, placed, measured))
            if changes:
                walk.replaced |= self._solve(layer, solved, quota)
            if remember:
                self._solved[layer.name] = solved
        walk.finish()
        self._job.progress("Pruning", len(quotas), len(quotas))
        return walk.replaced

    def _new_fit(self, layer: NamedConv, quota: Quota, generator: torch.Generator) -> LayerFit:
        effort, weight = self._effort, self._weight(layer)
        if quota == layer.zeros:  # a small correction needs no exact covariance
            effort = replace(effort, most_exact_taps=BUILTIN_EFFORT.most_exact_taps)
        return LayerFit(self._recorded.tape, weight, effort, self._calibration.images, generator)

    def _solve(self, layer: NamedConv, solved: _Solved, quota: Quota) -> Mapping[int, Tensor]:
        if solved.replaced is None or solved.quota != quota:
            weight, measured = self._weight(layer), self._sensitivities[layer.name]
            solved.quota, quota = quota, self._placed(layer, quota)
            if solved.fit:
                solved.replaced = solved.fit.prune(quota, measured)
            else:
                solved.replaced = {id(weight): by_magnitude(weight, quota, measured)}
        return solved.replaced

    def _placed(self, layer: NamedConv, quota: Quota) -> Quota:
        """Zeros that are too few to make the layer faster are left free to go anywhere."""
        if not isinstance(quota, int) or quota <= layer.zeros:
            return quota
        dense, sparse = self._tradeoff(layer).cost(np.array([0, quota / layer.size]))
        return self._kernels.quota(layer.conv, quota) if sparse < dense or self._timed else quota

    def _in_order(self, names: Mapping[str, Quota]) -> list[NamedConv]:
        return sorted((layer for layer in self._layers if layer.name in names), key=self._positions)

    @cached_property
    def _sensitivities(self) -> dict[str, sensitivity.Sensitivity]:
        job, names = self._job, [layer.name for layer in self._free]
        batches = [load() for load in self._sensitivity_data]
        found = sensitivity.measure(self._recorded, names, batches, job.seed, job.progress)
        for layer in self._free:
            if layer.name not in found:
                found[layer.name] = sensitivity.from_weights(self._weight(layer), layer.conv.groups)
        return found

    def _weight(self, layer: NamedConv) -> Tensor:
        return self._recorded.weight(layer.name)

    def _positions(self, layer: NamedConv) -> list[int]:
        return self._recorded.tape.convolutions(self._weight(layer))
