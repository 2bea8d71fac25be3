"""Compares a rewritten model with the original, on the example and on fresh inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from convswap.backends.devices import backend_for
from convswap.compiler.evidence import not_numbers, with_lively_weights
from convswap.compiler.inventory import Watching
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import name_of
from convswap.frontend.capture.state import trial
from convswap.frontend.capture.structure import flatten, map_tensors, unlabelled
from convswap.frontend.capture.trace import short_name
from convswap.frontend.fixed import exposing_choices
from convswap.frontend.module.forward import Graph
from convswap.frontend.module.stand_in import Forward
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    assemble,
    graph_for,
    graphs_of,
    plain_copy,
)
from convswap.report.data import Parity
from convswap.support.comparing import MODEL_TOLERANCE, scaled_error

_HALF = (torch.float16, torch.bfloat16)
_ROUNDINGS = {"round", "floor", "ceil", "trunc", "sign"}
_BEFORE_SELECTION = (
    "outputs were compared before a top-k, threshold or other choice that a tie flips"
)
_UNREPEATABLE = "the model differs from itself on one input, so only its graphs were compared"
_UNMOVED = "the model's outputs hardly depend on its input"


def mean_relative_error(actual: Tensor, expected: Tensor) -> float:
    """The customary mean of |a - b| / |b + 1|. Too weak to decide on, but people ask for it."""
    if actual.shape != expected.shape:
        return math.inf
    a, b = actual.detach().double(), expected.detach().double()
    ratios = (a - b).abs() / (b + 1).abs()
    ratios = ratios[ratios.isfinite()]
    return ratios.mean().item() if ratios.numel() else 0.0


@dataclass(frozen=True)
class Difference:
    largest: float = 0.0
    mean: float = 0.0
    bound: float = MODEL_TOLERANCE
    passed: bool = True  # as judged; a plain measurement leaves it alone
    note: str = ""

    def __or__(self, other: Difference) -> Difference:
        return Difference(
            max(self.largest, other.largest),
            max(self.mean, other.mean),
            max(self.bound, other.bound),
            self.passed and other.passed,
            other.note if self.passed and not other.passed else self.note or other.note,
        )


def check_parity(fast: OptimizedModel, original: nn.Module, example: Example) -> Parity:
    """In half precision and TF32 the reference is float64, and eager's own error sets the bound.

    Equal outputs prove something only if they are numbers, and if the input shows in them.
    """
    total, seen = _compare_on_inputs(fast, original, example)
    if total.passed and (cause := not_numbers(original, seen)):
        total = replace(total, passed=False, note=cause)
    elif total.passed and not _varies(seen, total.bound):
        total |= _compare_with_other_weights(fast, original, example)
    return Parity(total.passed, total.largest, total.bound, total.mean, len(seen), total.note)


def agrees(fast: OptimizedModel, original: nn.Module, example: Example) -> bool:
    """A quicker check, on noise alone."""
    original, (*_, inputs) = plain_copy(original, share_parameters=True), fresh_inputs(example)
    try:
        expected = _run(original, inputs)
    except Exception:  # the model checks its input's range, say
        expected = _run(original, inputs := example)
    return _judge(fast, original, None, inputs, expected).passed


def _compare_on_inputs(
    fast: OptimizedModel, original: nn.Module, example: Example
) -> tuple[Difference, list[list[Tensor]]]:
    """The difference, and for each input the original's values that were compared."""
    coarse = any(
        p.dtype in _HALF or backend_for(p.device).uses_tf32(p.dtype) for p in original.parameters()
    )
    precise = plain_copy(original).double() if coarse else None
    total, seen = Difference(), []
    untouched = original
    for number, inputs in enumerate([example, *fresh_inputs(example)]):
        original = plain_copy(untouched, share_parameters=True)
        try:
            expected = _run(original, inputs)
        except Exception:
            if number == 0:
                raise
            continue  # the model checks its input's range, say
        whole = _judge(fast, original, precise, inputs, expected)
        parts = _inner_graphs(fast, precise, inputs)
        if not whole.passed and difference(_run(original, inputs), expected).largest > whole.bound:
            whole = Difference(note=_UNREPEATABLE)
        elif not any(tensor.is_floating_point() for tensor in _values(expected)):
            parts += _before_last_choice(fast, original, inputs, whole.bound)
        for each in (whole, *(found for found, _ in parts)):
            total |= each
        seen.append(_values([expected, *(values for _, values in parts)]))
    return total, seen


def _values(result: Any) -> list[Tensor]:
    return [unlabelled(torch.as_tensor(leaf)) for leaf in flatten(result, _NUMERIC)[0]]


def _varies(seen: list[list[Tensor]], bound: float) -> bool:
    """A model that takes the example alone leaves nothing to tell by."""
    return len(seen) == 1 or any(difference(each, seen[0]).largest > bound for each in seen[1:])


def _compare_with_other_weights(
    fast: OptimizedModel, original: nn.Module, example: Example
) -> Difference:
    """For an untrained model, whose last layer may be zero or whose signal may fade."""
    graphs = graphs_of(fast)
    if not any(graph.plans for graph in graphs):
        return Difference()  # the original itself runs
    other = with_lively_weights(original, example)
    traces, plans = [graph.trace for graph in graphs], [graph.plans for graph in graphs]
    twin = assemble(plain_copy(other, share_parameters=True), traces, plans, example)
    found, seen = _compare_on_inputs(twin, other, example)
    if not_numbers(other, seen) or not _varies(seen, found.bound):
        return Difference(passed=False, note=f"{_UNMOVED}, so they prove nothing")
    return replace(found, note=f"{_UNMOVED}, so it was also checked with random weights")


def _before_last_choice(
    fast: nn.Module, original: nn.Module, inputs: Example, bound: float
) -> list[tuple[Difference, Any]]:
    """A class index is often the same for every input, unlike the scores behind it."""
    theirs = _choices(original, inputs)[-1:]
    nearest = theirs and _nearest(theirs[0], _choices(fast, inputs))
    # They may differ through an earlier tie, which `_judge` has allowed for.
    return [(nearest[0], theirs[0].given)] if nearest and nearest[0].largest <= bound else []


def _judge(model: Any, original: Any, precise: Any, inputs: Example, expected: Any) -> Difference:
    reference, bound = (original, inputs), MODEL_TOLERANCE
    if precise is not None:
        reference = precise, inputs.map(_widen)
        eager, expected = expected, _run(*reference)
        own = difference(eager, expected).largest
        bound = max(bound, 2 * own if math.isfinite(own) else 0)
    found = difference(_run(model, inputs), expected)
    if not found.largest <= bound and (theirs := _choices(*reference)):
        found = _before_a_tie(_choices(model, inputs), theirs, bound) or found
    return replace(found, bound=bound, passed=found.largest <= bound)


def distance(model: nn.Module, original: nn.Module, example: Example) -> Difference:
    return difference(_run(model, example), _run(original, example))


def difference(actual: Any, expected: Any) -> Difference:
    """Between two results of any structure. Each tensor is measured on its own scale."""
    (a, a_structure), (b, b_structure) = (flatten(r, _NUMERIC) for r in (actual, expected))
    if _skeleton(a_structure) != _skeleton(b_structure):
        return Difference(math.inf, math.inf)
    total = Difference()
    for x, y in zip(map(torch.as_tensor, a), map(torch.as_tensor, b), strict=True):
        if y.is_complex() and x.is_complex():
            x, y = torch.view_as_real(x.resolve_conj()), torch.view_as_real(y.resolve_conj())
        if y.is_floating_point():
            total |= Difference(scaled_error(x, y), mean_relative_error(x, y))
        elif not torch.equal(x, y):
            total |= Difference(math.inf)
    return total


_NUMERIC: Any = (Tensor, np.ndarray, np.number, float, int)


def _skeleton(structure: Any) -> Any:
    """Other objects cannot be compared, so only their types are."""
    return structure.form, structure.kind, structure.keys, list(map(_skeleton, structure.children))


def _run(model: Any, inputs: Example) -> Any:
    """`model` is a module, or a `forward` that is known to have no side effects."""
    with trial(model) if isinstance(model, nn.Module) else torch.no_grad():
        return map_tensors(Tensor.clone, inputs.run(model))  # it may return its own buffers


def _widen(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def fresh_inputs(example: Example) -> Iterator[Example]:
    """The example's values in another order, which keeps their range, then signed noise."""
    generator = torch.Generator().manual_seed(1)

    def shuffled(tensor: Tensor) -> Tensor:
        order = torch.randperm(tensor.numel(), generator=generator).to(tensor.device)
        return torch.empty_like(tensor).copy_(tensor.flatten()[order].view(tensor.shape))

    def noise(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return shuffled(tensor)
        scale = tensor.float().nan_to_num(0, 0, 0).square().mean().sqrt().item() or 1.0
        return torch.empty_like(tensor).copy_(
            torch.randn(tensor.shape, generator=generator) * scale
        )

    rank = example.image.dim()
    for draw in (shuffled, noise):
        yield example.map(lambda tensor: draw(tensor) if tensor.dim() == rank else tensor)  # noqa: B023


class _Choice(NamedTuple):
    """Flat, since a region holds them in another shape."""

    given: list[Tensor]
    chosen: list[Tensor]


def _choices(model: Any, inputs: Example) -> list[_Choice]:
    """Each operation of a call that turns real values into discrete ones."""
    made = []

    def note(function: Any, args: Any, kwargs: Any, result: Any, seconds: float) -> None:
        name = short_name(name_of(function))
        given = [t for t in flatten((args, kwargs))[0] if t.is_floating_point()]
        results = [torch.tensor(result)] if name == "__bool__" else flatten(result)[0]
        chosen = [t for t in results if name in _ROUNDINGS or not t.is_floating_point()]
        if given and chosen and not any(t.is_complex() for t in chosen):
            flat = [t.flatten().clone() for t in given], [t.flatten().double() for t in chosen]
            made.append(_Choice(*flat))

    with Watching(note):
        _run(model, inputs)
    exposed = with_choices_exposed(model, inputs) if isinstance(model, OptimizedModel) else None
    pairs = _run(exposed, inputs) if exposed else ()
    return made + [_Choice([a.flatten()], [b.flatten()]) for a, b in pairs]


def with_choices_exposed(fast: OptimizedModel, inputs: Example) -> OptimizedModel | None:
    """A model that returns `exposing_choices` of the trace for this size, if that makes any."""
    graph = graph_for(fast, inputs)
    if graph is None or not graph.plans or (trace := exposing_choices(graph.trace)) is None:
        return None
    return assemble(plain_copy(fast, share_parameters=True), [trace], [graph.plans], inputs)


def _nearest(theirs: _Choice, ours: Sequence[_Choice]) -> tuple[Difference, _Choice] | None:
    """Ours that was made from the most similar values, of those that were made from as many."""
    alike = (each for each in ours if [*map(len, each.given)] == [*map(len, theirs.given)])
    found = ((difference(each.given, theirs.given), each) for each in alike)
    return min(found, key=lambda pair: pair[0].largest, default=None)


def _before_a_tie(
    ours: Sequence[_Choice], theirs: Sequence[_Choice], tolerance: float
) -> Difference | None:
    """Where results differ only after a choice between near-equal values, compare those values."""
    total = Difference(note=_BEFORE_SELECTION)
    for choice in theirs:
        if nearest := _nearest(choice, ours):
            total |= nearest[0]
            if difference(nearest[1].chosen, choice.chosen).largest > 0:
                return total if total.largest <= tolerance else None
    return None


def _inner_graphs(
    fast: OptimizedModel, precise: nn.Module | None, inputs: Example
) -> list[tuple[Difference, Any]]:
    """Check each graph below Python code by itself: a detector's empty output proves nothing."""
    graphs = [graph for graph in graphs_of(fast) if graph.trace.path and graph.plans]
    if not graphs or graph_for(fast, inputs):
        return []
    found: list[tuple[Difference, Any]] = []

    def check(graph: Graph, *args: Any, **kwargs: Any) -> Any:
        if graph.trace.signature.tensors(args, kwargs) is None:
            return graph.original(*args, **kwargs)
        call = Example(args, kwargs)
        wide = None if precise is None else precise.get_submodule(graph.trace.path).forward
        expected = graph.original(*args, **kwargs)
        judged = _judge(graph, graph.original, wide, call, expected)
        found.append((judged, map_tensors(Tensor.clone, expected)))
        return expected

    checks = [_Checking(graph, check) for graph in graphs]
    try:
        for each in checks:
            each.install()
        _run(fast, inputs)
    finally:
        for each in checks:
            each.remove()
    return found


class _Checking(Forward):
    def __init__(self, graph: Graph, check: Callable[..., Any]) -> None:
        super().__init__(graph.module)
        self._check = partial(check, graph)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._check(*args, **kwargs)
