"""Lets a graph take tensor subclasses, once a call has shown that the model ignores their class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.structure import flatten
from convswap.frontend.capture.subclasses import PLAIN_TENSORS, is_label, unlabelled
from convswap.frontend.capture.tracer import same_result

_REMEDY = "pass x.as_subclass(torch.Tensor) if its values are all that matter"


class LabelledCalls:
    """For each combination of input classes, the classes that the original gives its results."""

    def __init__(self) -> None:
        self._known: dict[tuple[type, ...], list[type] | None] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()  # local classes cannot be pickled

    def run(
        self,
        tensors: Sequence[Tensor],
        graph: Callable[[list[Tensor]], Any],
        original: Callable[[], Any],
    ) -> Any:
        labelled = [tensor for tensor in tensors if type(tensor) not in PLAIN_TENSORS]
        if unsafe := [type(tensor).__name__ for tensor in labelled if not is_label(tensor)]:
            raise Mismatch(f"an input is a {unsafe[0]}, with its own behaviour or data; {_REMEDY}")
        # torchvision has a switch for whether results keep the class.
        key = (*map(type, tensors), *(type(tensor[...]) for tensor in labelled))
        if key not in self._known:
            with torch.no_grad():
                expected = original()
            same = same_result(graph(list(map(unlabelled, tensors))), expected)
            self._known[key] = list(map(type, flatten(expected)[0])) if same else None
            return expected
        if (kinds := self._known[key]) is None:
            name = type(labelled[0]).__name__
            raise Mismatch(f"the model treats a {name} otherwise than a plain tensor")
        results, structure = flatten(graph(list(map(unlabelled, tensors))))
        return structure.fill(map(_labelled, results, kinds))


def _labelled(tensor: Tensor, kind: Any) -> Tensor:
    return tensor if type(tensor) is kind else tensor.as_subclass(kind)
