"""Callables that take the place of a module's `forward`, and the warnings that they give."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.structure import PLAIN_TENSORS, flatten, is_label, unlabelled
from convswap.frontend.capture.tracer import same_result
from convswap.runtime.notices import Notices
from convswap.support.torch_internals import operations_are_intercepted

# Set while a graph runs its module's own `forward`, for which it gives the reasons itself.
INSIDE_GRAPH: ContextVar[bool] = ContextVar("inside_graph", default=False)


class StandIn:
    """A callable that takes the place of `__wrapped__`, for `inspect` and torch's exporters too."""

    __wrapped__: Any

    @property
    def __code__(self) -> CodeType:
        wrapped = self.__wrapped__
        return getattr(wrapped, "__code__", None) or wrapped.__call__.__code__


class Forward(StandIn):
    """Installed as `module.forward`, so that the module's own hooks still run around it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._own_forward: Any = None

    def install(self) -> None:
        self._own_forward = vars(self.module).get("forward")
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self._own_forward is not None:
            vars(self.module)["forward"] = self._own_forward

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The `forward` that it replaced."""
        return self._own_forward or type(self.module).forward.__get__(self.module)


def own_forward(module: nn.Module) -> Any:
    """What the model's code has put in the place of the class's `forward`, if anything."""
    forward = vars(module).get("forward")
    while isinstance(forward, Forward):
        forward = forward._own_forward
    return forward


def without_stand_ins(model: nn.Module) -> nn.Module:
    """`model`, in which every module has its own `forward` again."""
    for module in model.modules():
        while isinstance(forward := vars(module).get("forward"), Forward):
            forward.remove()
    return model


class Bypassed(Forward):
    """On a convolution inside a graph, which only a call that goes around the graph reaches."""

    def __init__(self, module: nn.Module, name: str, notices: Notices) -> None:
        super().__init__(module)
        self._name, self._notices = name, notices

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (operations_are_intercepted() or INSIDE_GRAPH.get() or self.module.training):
            self._notices.give(
                "bypassed",
                f"convswap: {self._name} runs in plain PyTorch here, because a submodule or a "
                "method other than forward was called, and only forward is optimised. Optimise "
                "that part by itself, as in convswap.optimize(model.backbone, x); for a method, "
                "first wrap it in a module whose forward calls it",
            )
        return self.__wrapped__(*args, **kwargs)


_REMEDY = "pass x.as_subclass(torch.Tensor) if its values are all that matter"


def run_labelled(
    known: dict[tuple[type, ...], list[type] | None],
    tensors: Sequence[Tensor],
    graph: Callable[[list[Tensor]], Any],
    original: Callable[[], Any],
) -> Any:
    """`known` gathers the classes that the original gives its results, by those of the inputs."""
    labelled = [tensor for tensor in tensors if type(tensor) not in PLAIN_TENSORS]
    if unsafe := [type(tensor).__name__ for tensor in labelled if not is_label(tensor)]:
        raise Mismatch(f"an input is a {unsafe[0]}, with its own behaviour or data; {_REMEDY}")
    # torchvision has a switch for whether results keep the class.
    key = (*map(type, tensors), *(type(tensor[...]) for tensor in labelled))
    if key not in known:
        with torch.no_grad():
            expected = original()
        same = same_result(graph(list(map(unlabelled, tensors))), expected)
        known[key] = list(map(type, flatten(expected)[0])) if same else None
        return expected
    if (kinds := known[key]) is None:
        name = type(labelled[0]).__name__
        raise Mismatch(f"the model treats a {name} otherwise than a plain tensor")
    results, structure = flatten(graph(list(map(unlabelled, tensors))))
    return structure.fill(map(_labelled, results, kinds))


def _labelled(tensor: Tensor, kind: Any) -> Tensor:
    return tensor if type(tensor) is kind else tensor.as_subclass(kind)
