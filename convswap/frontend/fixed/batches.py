"""Shows that a trace treats every image alike, at any batch size.

The trace is run on one image and on two. Each tensor must have one axis that doubles, along which
the images follow each other. That cannot reveal a limit which only a larger batch would reach, as
in `x[:8]`, so whatever counts places along that axis is refused.
"""

from collections import ChainMap
from typing import Any

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.flow import given_to, reads_size, run_node
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.trace import CHECKS
from convswap.frontend.fusion.canonical.maps import Unsupported
from convswap.frontend.fusion.patterns import name_of_node

# A guard on the batch size must hold for all of these.
_BATCHES = (*range(1, 65), 1000, 10**6)
_COUNTS = "depends on the size of the batch"


class Runs:
    """Each node's result for `one` image, and for `two`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.one: dict[fx.Node, Any] = {}
        self.two: dict[fx.Node, Any] = {}
        self._by_batch: dict[fx.Node, list[Any]] = {}  # the numbers that depend on it
        self._uneven: set[fx.Node] = set()  # tensors that tell the images apart, or count them

    def of(self, node: fx.Node) -> tuple[Any, Any]:
        return self.one[node], self.two[node]

    def check(self, node: fx.Node, *, from_data: bool) -> None:
        """Of a node that has just run. Its values mean nothing if it is `from_data`."""
        self._follow_numbers(node)
        if self._counts_images(node):
            raise Unsupported(_COUNTS)
        if not from_data and not reads_size(node) and self._is_uneven(node):
            self._uneven.add(node)
            if node.meta["traced"].target in CHECKS:
                raise Mismatch

    def require_even(self, node: fx.Node) -> None:
        """Of an argument that does not follow from the input's values."""
        varies = node in self._by_batch and len(set(self._by_batch[node])) > 1
        if varies or node in self._uneven:
            raise Unsupported(_COUNTS)

    def _follow_numbers(self, node: fx.Node) -> None:
        """For many batch sizes, so that every guard on them is tried."""
        one, two = self.of(node)
        numbers = {n: self._by_batch[n] for n in node.all_input_nodes if n in self._by_batch}
        if reads_size(node) and one != two:
            self._by_batch[node] = [one * batch for batch in _BATCHES]
        elif numbers and (one is None or isinstance(one, int | float)):
            self._by_batch[node] = []
            for place in range(len(_BATCHES)):
                own = ChainMap({n: each[place] for n, each in numbers.items()}, self.one)
                try:
                    result = run_node(node, self._module, *given_to(node, own.__getitem__))
                except (AssertionError, ArithmeticError) as error:
                    raise Mismatch from error
                self._by_batch[node].append(result)
        else:  # a tensor may depend on the batch only in ways that two batches show
            for first, *rest in numbers.values():
                if {*rest} != {first} and rest != [first * batch for batch in _BATCHES[1:]]:
                    raise Unsupported(_COUNTS)

    def _counts_images(self, node: fx.Node) -> bool:
        name = name_of_node(node)
        if name not in ("getitem", "assign", "split", "roll") or not node.args:
            return False
        (one, *args), kwargs = given_to(node, self.one.__getitem__)
        (two, *later), _ = given_to(node, self.two.__getitem__)
        if not isinstance(one, Tensor) or (axis := doubling_axis(one, two)) is None:
            return False
        if name in ("getitem", "assign"):
            return _cuts_batch(one, two, args[0], later[0])
        unnamed = 0 if name == "split" else axis  # `roll` then runs through all axes
        dims = next(iter(args[1:]), kwargs.get("dim", kwargs.get("dims", unnamed)))
        return any(dim % one.dim() == axis for dim in ([dims] if type(dims) is int else dims))

    def _is_uneven(self, node: fx.Node) -> bool:
        sources, name = set(node.all_input_nodes), name_of_node(node)
        if name in ("getitem", "narrow", "index_select") and isinstance(self.one[node], Tensor):
            whole: Any = node.args[0]
            if isinstance(self.one[whole], Tensor):
                axis = doubling_axis(*self.of(whole))
                if axis is None and doubling_axis(*self.of(node)) is not None:
                    return True  # each image takes a row of its own from a table
                if axis == 0 and name == "getitem":  # which of the equal images does not matter
                    first, *others = _as_tuple(node.args[1])
                    sources -= {first} - {whole, *others} if isinstance(first, fx.Node) else set()
        return not self._uneven.isdisjoint(sources) or not _alike(*self.of(node))


def _cuts_batch(one: Tensor, two: Tensor, first: Any, second: Any) -> bool:
    """Whether the index, given for each run, has a slice with fixed ends on the doubling axis."""
    first, second = _as_tuple(first), _as_tuple(second)
    for place, (part, later) in enumerate(zip(first, second, strict=True)):
        if isinstance(part, slice) and (part.start or part.stop is not None) and part == later:
            emptied = [(*index[:place], slice(0), *index[place + 1 :]) for index in (first, second)]
            if one[emptied[0]].shape == two[emptied[1]].shape:
                return True
    return False


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _alike(one: Any, two: Any) -> bool:
    if one is two or not isinstance(one, Tensor | tuple | list):
        return True
    if not isinstance(one, Tensor):
        return len(one) == len(two) and all(map(_alike, one, two))
    try:
        axis = doubling_axis(one, two)
    except Unsupported:
        return False
    parts = [two] if axis is None else two.chunk(2, axis)
    return all(torch.allclose(part, one, equal_nan=True) for part in parts)


def doubling_axis(one: Tensor, two: Tensor) -> int | None:
    """None if no axis changes with the batch."""
    changed = [axis for axis, n in enumerate(one.shape) if two.shape[axis : axis + 1] != (n,)]
    doubled = [n * 2 if axis in changed[:1] else n for axis, n in enumerate(one.shape)]
    if list(two.shape) != doubled:
        raise Unsupported("works across the images of a batch")
    return next(iter(changed), None)
