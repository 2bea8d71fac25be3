"""Compiles, runs and times the candidates of one call, planning each of them only once."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from convswap.compiler.compiling import Compilation, by_every_name
from convswap.compiler.timing import time_models
from convswap.compress.compressed import CompressedModel
from convswap.compress.data.batches import Batch
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import assemble, plain_copy
from convswap.ir.plan import RegionPlan
from convswap.ir.precision import NarrowLayer
from convswap.recipe import Recipe
from convswap.runtime.notices import Silence
from convswap.runtime.runner import building_at_once, clamping
from convswap.support.errors import ParityError

Run = Callable[[Batch], Any]  # gives one model's outputs
_SPARSE, _FOR_THE_SEARCH = "ellr", "for the search"


@dataclass(frozen=True)
class LayerSeconds:
    """All calls of one layer, timed in turns. Infinite where no such kernel may run it."""

    sparse: float
    dense: float


class Candidates:
    """FFT's options are off here. A model's weights must not change once it has been compiled."""

    def __init__(self, examples: Sequence[Example], recipe: Recipe) -> None:
        self.examples, self.recipe = examples, recipe.without_fft_options()
        self._known: list[Compilation] = []

    def compiled(
        self, candidate: CompressedModel, label: str = "", *, every_size: bool = True
    ) -> Compilation:
        """A model that is only to be compared with needs no more than the first size."""
        examples = self.examples if every_size else self.examples[:1]
        for known in self._known:
            if known.model is candidate.model and len(known.examples) >= len(examples):
                return known
        recipe = self.recipe.labelled(label)
        self._known.append(Compilation(candidate.model, examples, recipe, candidate.layers))
        return self._known[-1]

    def baseline(self, original: nn.Module) -> nn.Module:
        """Optimised, unless a forced implementation fails on these weights."""
        exact = CompressedModel.in_float(original)
        try:
            return self.compiled(exact, "without lossy steps", every_size=False).fast
        except ParityError:
            return original

    def run(self, candidate: CompressedModel) -> Run:
        """On generated kernels where that is faster, or where they round in their own way.

        Planning takes longer than evaluating, so an earlier model's plan serves if it can.
        """
        if candidate.layers or not self.examples[0].backend.asynchronous:
            with contextlib.suppress(ParityError):
                wanted = _precisions(candidate.layers)
                alike = [each for each in self._known if _precisions(each.narrow) == wanted]
                own = [each for each in alike if each.model is candidate.model]
                planned = next(iter(own + alike), None) or self.compiled(
                    candidate, "to evaluate it", every_size=False
                )
                if not planned.fast.report.kept_original:
                    return _as_served(on_plan_of(planned, candidate))
        return in_torch(candidate)

    def layer_seconds(self, candidate: CompressedModel) -> dict[int, LayerSeconds]:
        """By the id of each weight whose layer would be swapped."""
        recipe = self.recipe.labelled(_FOR_THE_SEARCH)
        planned = Compilation(candidate.model, self.examples[:1], recipe, candidate.layers)
        weights = dict(candidate.model.named_parameters(remove_duplicate=False))
        totals: dict[int, LayerSeconds] = {}
        for decision in (each for each in planned.plan.decisions[0] if each.weight_name in weights):
            timed = {c.implementation: c.seconds for c in decision.candidates if c.seconds}
            if recipe.insists_on(decision):
                timed = {n: s for n, s in timed.items() if n == decision.choice.implementation}
            sparse, dense = timed.pop(_SPARSE, math.inf), min(timed.values(), default=math.inf)
            earlier = totals.get(key := id(weights[decision.weight_name]), LayerSeconds(0, 0))
            totals[key] = LayerSeconds(earlier.sparse + sparse, earlier.dense + dense)
        return totals

    def seconds(self, candidates: Sequence[CompressedModel]) -> list[float]:
        """Of a call of each, timed in turns. The first is only compared with."""
        fast = {
            str(number): self.compiled(each, _FOR_THE_SEARCH, every_size=number > 0).fast
            for number, each in enumerate(candidates)
        }
        times = list(time_models(fast, self.examples[0]).values())
        return [times[0].median / each.speedup_over(times[0]).median for each in times]


def in_torch(candidate: CompressedModel) -> Run:
    model = candidate.simulation()
    return lambda batch: batch.matching(model).call(model)


def on_plan_of(other: Compilation, candidate: CompressedModel) -> nn.Module:
    """A copy of the candidate, of its own class, that shares its weights and gives no warnings."""
    layers = by_every_name(candidate.model, candidate.layers)

    def own(plan: RegionPlan, trace: int, index: int) -> RegionPlan:
        return replace(
            plan, quantized=other.inventory.regions[trace][index].region.narrow_layers(layers)
        )

    plans: list[Plans] = [
        [[own(plan, trace, index) for plan in sizes] for index, sizes in enumerate(regions)]
        for trace, regions in enumerate(other.plan.plans)
    ]
    twin = plain_copy(candidate.model, share_parameters=True)
    assemble(twin, other.traces.all, plans, other.examples[0], notices=Silence())
    return twin


def _as_served(native: nn.Module) -> Run:
    """Runs batches as the returned model would, once it has built kernels for their size."""
    sizes: dict[Any, bool] = {}

    def run(batch: Batch) -> Any:
        size = tuple(shape[int(batch.batched) :] for shape in batch.shapes)
        with (
            building_at_once(sizes.setdefault(size, len(sizes) < _MOST_SIZES_BUILT)),
            clamping(False),
        ):
            return batch.matching(native).call(native)

    return run


def _precisions(layers: Mapping[str, NarrowLayer]) -> dict[str, str]:
    return {name: layer.precision for name, layer in layers.items()}


_MOST_SIZES_BUILT = 4  # further ones run as unplanned sizes do
