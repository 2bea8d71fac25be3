"""Decides what is returned: the rewritten model if it is right and faster, else the original."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from convswap.compiler.evidence import fake_quantizer_advice
from convswap.compiler.narrow_parity import check_narrow
from convswap.compiler.parity import check_parity, distance
from convswap.compiler.planning import ModelPlan
from convswap.compiler.timing import fold, measurably_faster, settled, time_against_baselines
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import trial
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import OptimizedModel, assemble, hand_over, plain_copy
from convswap.report.data import LossyError, Parity, Timing
from convswap.support.errors import ParityError
from convswap.support.progress import Progress


@dataclass(frozen=True)
class CheckedModel:
    """The model to return. Its parities and timings are in the order of the examples."""

    model: OptimizedModel
    parities: Sequence[Parity]
    timings: Sequence[Timing | None]
    lossy: LossyError | None = None
    kept_original: str = ""
    warnings: tuple[str, ...] = ()


def rewrite_and_check(planned: ModelPlan) -> CheckedModel:
    """Only copies of the model are called, so that no call spoils it as parity's reference."""
    inventory, recipe = planned.inventory, planned.recipe
    model, traces, examples = inventory.model, inventory.traces, inventory.examples
    eager = plain_copy(model, share_parameters=True)
    forced, progress = recipe.force is not None, recipe.progress

    def build(plans: Sequence[Plans]) -> OptimizedModel:
        return assemble(plain_copy(model, share_parameters=True), traces, plans, examples[0])

    def as_planned() -> OptimizedModel:
        fast = build(planned.plans)
        hand_over(fast, planned.prebuilt)
        planned.prebuilt.clear()
        return fast

    def original(reason: str) -> CheckedModel:
        unplanned: list[Plans] = [[] for _ in traces]
        parities = [check_parity(build(unplanned), model, example) for example in examples]
        return CheckedModel(build(unplanned), parities, [None] * len(examples), None, reason)

    if not any(planned.plans):
        return original("it has no convolution that can be swapped")
    decided, exact = forced or planned.pinned, not (planned.quantized or planned.lossy)
    fast = as_planned() if exact else build(planned.exact)
    parities: list[Parity] = []
    for example in examples:
        progress("Checking parity", len(parities), len(examples))
        parities.append(check_parity(fast, model, example))
    if planned.quantized and all(parity.passed for parity in parities):
        fast = as_planned()
        parities = [check_narrow(fast, *each) for each in zip(examples, parities, strict=True)]
    progress("Checking parity", len(examples), len(examples))
    if failed := next((parity for parity in parities if not parity.passed), None):
        failure = (
            f"the rewritten model failed parity: its error is {failed.max_error:.1e}, "
            f"and {failed.tolerance:.1e} is allowed"
            if failed.max_error > failed.tolerance
            else f"parity cannot be shown: {failed.note}"
        )
        if advice := fake_quantizer_advice(model):
            failure = f"{failure}. {advice}"
        if forced:
            raise ParityError(failure)
        return replace(original(failure), warnings=(failure,))
    lossy = None
    if planned.lossy:
        fast = as_planned()
        with trial(fast):  # timing needs a model that has run at every size
            for example in examples[1:]:
                example.run(fast)
        change = distance(fast, eager, examples[0])
        lossy = LossyError(change.largest, change.mean)
    folded = fold(eager, [trace for trace in traces if not trace.sizes], examples)
    timings = _time(fast, eager, folded, examples, decided, progress)
    if decided or measurably_faster(timings):
        return CheckedModel(fast, parities, timings, lossy)
    return replace(original("the rewritten model was not measurably faster"), timings=timings)


def _time(
    fast: nn.Module,
    eager: nn.Module,
    folded: nn.Module | None,
    examples: Sequence[Example],
    decided: bool,
    progress: Progress,
) -> list[Timing]:
    timings: list[Timing] = []

    def advance(share: float) -> None:
        progress("Timing the model", int(100 * (len(timings) + share)), 100 * len(examples))

    def advance_again(share: float) -> None:
        progress("Timing it for longer", int(100 * share), 100)

    for example in examples:
        measure = partial(time_against_baselines, fast, eager, folded, example)
        timing = measure(advance)
        timings.append(timing if decided else settled(timing, partial(measure, advance_again)))
    return timings
