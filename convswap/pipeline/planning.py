"""Asks the planner about every region that the examples reach."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from convswap.frontend.module.forward import Plans, RegionNode
from convswap.frontend.module.wrapper import OptimizedModel, graphs_of
from convswap.ir.narrow import NarrowLayer
from convswap.ir.plan import LayerDecision, Tiling
from convswap.kernels.registry import implementation_names
from convswap.lowering.layers import Prebuilt
from convswap.pipeline.inventory import RegionInventory, RegionVisit
from convswap.support.errors import InputError
from convswap.support.progress import Progress
from convswap.support.suggest import unknown
from convswap.tuning.planner import RegionCall, plan_regions
from convswap.tuning.rules.reading import check_options
from convswap.tuning.rules.ruleset import RuleSet, load_rules


@dataclass(frozen=True)
class Preferences:
    """What the caller says about choosing implementations."""

    rules: RuleSet
    force: str | None = None
    options: dict[str, Tiling] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, rules: str | os.PathLike[str] | None, force: str | None, **fft_options: Any
    ) -> Preferences:
        if force is not None and force not in implementation_names():
            raise InputError(unknown("implementation", str(force), implementation_names()))
        given = {name: value for name, value in fft_options.items() if value is not None}
        check_options("fft", given)
        return cls(load_rules(rules), force, {"fft": given} if given else {})

    def pin(self, decision: LayerDecision) -> str | None:
        return self.rules.propose(decision.name, decision.spec, decision.sparsity).pinned

    def insist_on(self, decision: LayerDecision) -> bool:
        return decision.choice.implementation == (self.force or self.pin(decision))


@dataclass(frozen=True)
class ModelPlan:
    plans: list[Plans]  # for each trace
    decisions: list[list[LayerDecision]]  # for each example, one for each call of a convolution
    pinned: bool  # a rule insists on some layer's implementation
    prebuilt: dict[tuple[int, int, int], Prebuilt]  # by trace, region and plan

    def hand_over(self, fast: OptimizedModel) -> None:
        """Give the verified layers to a model that has just been assembled from `plans`."""
        for trace, graph in enumerate(graphs_of(fast)):
            program = graph.review().program
            nodes = [] if program is None else program.children()
            for index, node in enumerate(n for n in nodes if isinstance(n, RegionNode)):
                for number in range(len(node.runner.plans)):
                    node.runner.adopt(number, self.prebuilt.pop((trace, index, number), {}))
        self.prebuilt.clear()

    @property
    def exact(self) -> list[Plans]:
        return [[[plan.exact() for plan in sizes] for sizes in plans] for plans in self.plans]

    @property
    def lossy(self) -> bool:
        """Whether an FFT option is on."""
        return any(each.choice.lossy for decisions in self.decisions for each in decisions)

    @property
    def quantized(self) -> bool:
        return any(plan.quantized for plans in self.plans for sizes in plans for plan in sizes)


def plan(
    inventory: RegionInventory,
    preferences: Preferences,
    progress: Progress | None,
    quantized: Mapping[str, NarrowLayer],
) -> ModelPlan:
    visits = list(dict.fromkeys(visit for visits in inventory.visits for visit in visits))
    results = plan_regions(
        [_call(inventory, visit) for visit in visits],
        rules=preferences.rules,
        force=preferences.force,
        options=preferences.options or None,
        progress=progress,
        quantized=quantized,
    )
    plans: list[Plans] = [[[] for _ in range(count)] for count in inventory.region_counts]
    decisions: dict[RegionVisit, list[LayerDecision]] = {}
    prebuilt = {}
    for visit, result in zip(visits, results, strict=True):
        sizes = plans[visit.trace][visit.index]
        decisions[visit] = result.decisions
        prebuilt[visit.trace, visit.index, len(sizes)] = result.prebuilt
        sizes.append(result.plan)
    return ModelPlan(
        [regions if all(regions) else [] for regions in plans],
        [[each for visit in visits for each in decisions[visit]] for visits in inventory.visits],
        any(
            preferences.pin(each) not in (None, "torch")
            for layers in decisions.values()
            for each in layers
        ),
        prebuilt,
    )


def _call(inventory: RegionInventory, visit: RegionVisit) -> RegionCall:
    site = inventory.sites[visit.trace, visit.index]
    return RegionCall(site.region, visit.shapes, site.dtype, site.device, site.channels_last)
