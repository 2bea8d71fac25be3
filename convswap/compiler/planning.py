"""Asks the planner about every region that the examples reach."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from convswap.compiler.inventory import RegionInventory, RegionVisit
from convswap.frontend.fusion.fuser import PlacedRegion
from convswap.frontend.module.forward import Plans
from convswap.ir.plan import PLAIN_TORCH, Choice, LayerDecision, RegionPlan
from convswap.ir.precision import NarrowLayer
from convswap.recipe import Recipe
from convswap.runtime.building import Prebuilt
from convswap.tuning.planner import RegionCall, plan_regions


@dataclass(frozen=True)
class ModelPlan:
    plans: list[Plans]  # for each trace
    decisions: list[list[LayerDecision]]  # for each example, one for each call of a convolution
    pinned: bool  # a rule insists on some layer's implementation
    prebuilt: dict[tuple[int, int, int], Prebuilt]  # by trace, region and plan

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
    recipe: Recipe,
    quantized: Mapping[str, NarrowLayer],
    general_is_right: Callable[[], bool],
) -> ModelPlan:
    """General traces that no example reaches serve other sizes, on the same choices, if right."""
    visits = list(dict.fromkeys(visit for visits in inventory.visits for visit in visits))
    results = plan_regions(
        [_call(inventory, visit) for visit in visits],
        rules=recipe.rule_set,
        force=recipe.force,
        options=recipe.options,
        progress=recipe.progress,
        quantized=quantized,
    )
    plans: list[Plans] = [[[] for _ in regions] for regions in inventory.regions]
    decisions: dict[RegionVisit, list[LayerDecision]] = {}
    prebuilt = {}
    for visit, result in zip(visits, results, strict=True):
        sizes = plans[visit.trace][visit.index]
        decisions[visit] = result.decisions
        prebuilt[visit.trace, visit.index, len(sizes)] = result.prebuilt
        sizes.append(result.plan)
    if inventory.traces and inventory.traces[0].sizes and general_is_right():
        chosen = {each.name: each.choice for visit in visits[::-1] for each in decisions[visit]}
        for number, regions in enumerate(inventory.regions):
            if not any(plans[number]):
                plans[number] = [[_borrowed(placed, chosen, quantized)] for placed in regions]
    return ModelPlan(
        [regions if all(regions) else [] for regions in plans],
        [[each for visit in visits for each in decisions[visit]] for visits in inventory.visits],
        any(
            recipe.pin(each) not in (None, "torch")
            for layers in decisions.values()
            for each in layers
        ),
        prebuilt,
    )


def _borrowed(
    placed: PlacedRegion, chosen: Mapping[str, Choice], quantized: Mapping[str, NarrowLayer]
) -> RegionPlan:
    convs, shapes = placed.region.convs, tuple(n.meta["traced"].tensor.shape for n in placed.inputs)
    choices = {value: chosen.get(conv.name, PLAIN_TORCH) for value, conv in convs.items()}
    return RegionPlan(shapes, choices, quantized=placed.region.narrow_layers(quantized))


def _call(inventory: RegionInventory, visit: RegionVisit) -> RegionCall:
    site = inventory.sites[visit.trace, visit.index]
    return RegionCall(site.region, visit.shapes, site.dtype, site.device, site.channels_last)
