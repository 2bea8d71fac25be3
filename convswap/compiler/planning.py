"""Asks the planner about every region that the examples reach."""

from collections.abc import Mapping
from dataclasses import replace

from convswap.compiler.inventory import RegionInventory, RegionVisit
from convswap.compiler.parity import agrees
from convswap.frontend.fusion.fuser import PlacedRegion
from convswap.frontend.module.forward import Plans
from convswap.ir.plan import PLAIN_TORCH, Choice, LayerDecision, RegionPlan
from convswap.ir.precision import NarrowLayer
from convswap.recipe import Recipe
from convswap.runtime.building import Prebuilt
from convswap.tuning.planner import plan_regions


class ModelPlan:
    """A plan for each region at each size. Making it times the layers."""

    def __init__(
        self, inventory: RegionInventory, recipe: Recipe, narrow: Mapping[str, NarrowLayer]
    ) -> None:
        self.inventory, self.recipe = inventory, recipe
        visits = list(dict.fromkeys(visit for visits in inventory.visits for visit in visits))
        results = plan_regions(
            [replace(inventory.sites[v.trace, v.index], input_shapes=v.shapes) for v in visits],
            rules=recipe.rule_set,
            force=recipe.force,
            options=recipe.options,
            progress=recipe.progress,
            quantized=narrow,
        )
        plans: list[Plans] = [[[] for _ in regions] for regions in inventory.regions]
        decided: dict[RegionVisit, list[LayerDecision]] = {}
        self.prebuilt: dict[tuple[int, int, int], Prebuilt] = {}  # by trace, region and plan
        for visit, result in zip(visits, results, strict=True):
            sizes = plans[visit.trace][visit.index]
            decided[visit] = result.decisions
            self.prebuilt[visit.trace, visit.index, len(sizes)] = result.prebuilt
            sizes.append(result.plan)
        # General traces that no example reaches serve other sizes, on the same choices.
        if inventory.traces and inventory.traces[0].sizes and _general_traces_agree(inventory):
            chosen = {each.name: each.choice for visit in visits[::-1] for each in decided[visit]}
            for number, regions in enumerate(inventory.regions):
                if not any(plans[number]):
                    plans[number] = [[_borrowed(placed, chosen, narrow)] for placed in regions]
        self.plans = [regions if all(regions) else [] for regions in plans]  # for each trace
        # For each example, one decision for each call of a convolution.
        self.decisions = [
            [each for visit in visits for each in decided[visit]] for visits in inventory.visits
        ]
        pins = (recipe.pin(each) for decisions in decided.values() for each in decisions)
        self.pinned = any(pin not in (None, "torch") for pin in pins)  # a rule insists on a kernel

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


def _general_traces_agree(inventory: RegionInventory) -> bool:
    """Checks their rewriting. Each kernel is checked when another size first needs it."""
    model, example = inventory.model, inventory.examples[0]
    general = [number for number, trace in enumerate(inventory.traces) if not trace.sizes]
    return agrees(inventory.in_torch(model, example, general), model, example)


def _borrowed(
    placed: PlacedRegion, chosen: Mapping[str, Choice], quantized: Mapping[str, NarrowLayer]
) -> RegionPlan:
    convs, shapes = placed.region.convs, tuple(n.meta["traced"].tensor.shape for n in placed.inputs)
    choices = {value: chosen.get(conv.name, PLAIN_TORCH) for value, conv in convs.items()}
    return RegionPlan(shapes, choices, quantized=placed.region.narrow_layers(quantized))
