"""`torch.compile(model, backend="convswap")`, found through an entry point.

Dynamo passes weights as arguments, and may use one graph for several instances of a class. So each
set of weights is bound into a module of its own, which goes through `optimize`'s pipeline.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from convswap.compiler.compiling import Compilation
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import CONVOLUTIONS
from convswap.frontend.capture.state import Randomness, named_tensors
from convswap.frontend.module.gradients import detached, differentiable_outputs, with_gradients
from convswap.frontend.module.wrapper import model_of
from convswap.recipe import Recipe
from convswap.support.comparing import Fingerprint
from convswap.support.errors import InputError, unknown
from convswap.support.torch_internals import any_autocast_enabled, is_static_input

_SWITCHES = ("_enter_", "_exit_")  # autocast and inference mode, which a graph may leave changed


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options={"force": NAME}` is `optimize`'s `force`. There is only one `mode`."""
    for key in options or ():
        if key != "force":
            raise InputError(unknown("option", key, ["force"]))
    recipe = Recipe(force=(options or {}).get("force"))
    called = [getattr(node.target, "__name__", "") for node in graph.graph.nodes]
    if set(called).isdisjoint(CONVOLUTIONS) or any(name.startswith(_SWITCHES) for name in called):
        return graph.forward
    return _Compiled(graph, _Roles(graph, example_inputs), recipe)


class _Roles:
    """What each of the graph's arguments is, by position."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self.weights: list[int] = []
        self.inputs: list[int] = []
        self.numbers: list[int] = []
        self.sizes: dict[int, tuple[int, int]] = {}  # the input and the axis that it measures
        nodes = graph.graph.find_nodes(op="placeholder")
        for place, (node, value) in enumerate(zip(nodes, arguments, strict=True)):
            # With dynamic shapes a Python float arrives as a tensor, which is only ever unwrapped.
            if not isinstance(value, Tensor) or {user.target for user in node.users} == {"item"}:
                self.numbers.append(place)
            elif isinstance(value, nn.Parameter) or is_static_input(value):
                self.weights.append(place)
            else:
                self.inputs.append(place)
        axes = {
            str(size): (index, axis)
            for index, place in enumerate(self.inputs)
            for axis, size in enumerate(nodes[place].meta["example_value"].shape)
            if isinstance(size, torch.SymInt)
        }
        for place in list(self.numbers):
            if source := axes.get(str(nodes[place].meta.get("example_value"))):
                self.numbers.remove(place)
                self.sizes[place] = source


class _Number(float):
    def item(self) -> float:
        return float(self)


class _Bound(nn.Module):
    """The graph as a module that takes the true inputs alone."""

    def __init__(self, graph: fx.GraphModule, roles: _Roles, numbers: tuple[Any, ...]) -> None:
        super().__init__()
        # As a function, the graph is spared each copy that the pipeline makes of this module.
        self.graph: Any = graph if any(named_tensors(graph)) else lambda *args: graph.forward(*args)
        self.roles = roles
        self.numbers = numbers
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        roles = self.roles
        given: dict[int, Any] = dict(zip(roles.inputs, inputs, strict=True))
        given |= zip(roles.numbers, self.numbers, strict=True)
        given |= {place: getattr(self, f"weight_{place}") for place in roles.weights}
        given |= {place: inputs[index].size(axis) for place, (index, axis) in roles.sizes.items()}
        return self.graph(*(given[place] for place in range(len(given))))


def _numbers(roles: _Roles, arguments: Sequence[Any]) -> tuple[Any, ...]:
    values = (arguments[place] for place in roles.numbers)
    return tuple(_Number(v.item()) if isinstance(v, Tensor) else v for v in values)


def _bind(module: nn.Module, roles: _Roles, arguments: Sequence[Any]) -> None:
    """Parameters, because the pipeline shares those; they use the caller's own memory."""
    for place in roles.weights:
        module.register_parameter(f"weight_{place}", nn.Parameter(arguments[place].detach(), False))


class _Instance:
    """The optimised graph for one model's weights."""

    def __init__(
        self, graph: fx.GraphModule, roles: _Roles, recipe: Recipe, arguments: Sequence[Any]
    ) -> None:
        self.roles, self.numbers = roles, _numbers(roles, arguments)
        self._graph, self.trains = graph, False
        self._note(arguments)
        bound = _Bound(graph, roles, self.numbers)
        with torch.inference_mode(False):
            _bind(bound, roles, arguments)
            example = Example(tuple(arguments[place] for place in roles.inputs)).copy()
            self.fast = Compilation(bound, [example], recipe).fast

    def _note(self, arguments: Sequence[Any]) -> None:
        """Through aliases, since holding the weights themselves would keep their model alive."""
        weights = [arguments[place] for place in self.roles.weights]
        self._addresses = list(map(Tensor.data_ptr, weights))
        self._fingerprint = Fingerprint(list(map(Tensor.detach, weights)))

    def __call__(self, *arguments: Any) -> Any:
        addresses = [arguments[place].data_ptr() for place in self.roles.weights]
        if addresses != self._addresses or self._fingerprint.changed():
            with torch.inference_mode(False):
                _bind(model_of(self.fast), self.roles, arguments)  # packed again on the same plan
            self._note(arguments)
        return self.fast(*(arguments[place] for place in self.roles.inputs))

    def recompute(self, *arguments: Any) -> Any:
        self.trains = True  # from now on, running the graph once is cheaper
        return self._graph.forward(*arguments)


class _Compiled:
    """Optimises at the first call, when the tensors are real."""

    def __init__(self, graph: fx.GraphModule, roles: _Roles, recipe: Recipe) -> None:
        self._graph, self._roles, self._recipe = graph, roles, recipe
        self._instances = WeakIdKeyDictionary()  # by a weight, so that each ends with its model
        self._lock = threading.Lock()
        self._screened = False
        self._differentiable: list[bool] | None = None

    def __call__(self, *arguments: Any) -> Any:
        instance = self._instance(arguments)
        if instance is None or instance.numbers != _numbers(self._roles, arguments):
            return self._graph.forward(*arguments)
        if not any(self._differentiable or ()):
            with torch.no_grad():
                outputs = instance(*arguments)
            return detached(outputs) if torch.is_grad_enabled() else outputs
        if instance.trains:
            return self._graph.forward(*arguments)
        assert self._differentiable is not None
        return with_gradients(instance, instance.recompute, self._differentiable, *arguments)

    def _instance(self, arguments: Sequence[Any]) -> _Instance | None:
        with self._lock:
            if not self._screened:
                self._differentiable = self._screen(arguments)
                self._screened = True
            if self._differentiable is None:
                return None
            key = next(arguments[p] for p in self._roles.weights if arguments[p].dim() == 4)
            if key not in self._instances:
                self._instances[key] = _Instance(self._graph, self._roles, self._recipe, arguments)
            instance: _Instance = self._instances[key]
            return instance

    def _screen(self, arguments: Sequence[Any]) -> list[bool] | None:
        """Which outputs have gradients; None for a graph that must run as it is.

        Optimising runs the graph many times, so it must have no effect but its result. Dynamo makes
        a new graph for each gradient mode and training flag, so one look is enough.
        """
        roles, tensors = self._roles, [a for a in arguments if isinstance(a, Tensor)]
        if (
            not any(arguments[place].numel() for place in roles.inputs)
            or not any(arguments[place].dim() == 4 for place in roles.weights)
            or any(type(t) not in (Tensor, nn.Parameter) or t.is_meta for t in tensors)
            or any_autocast_enabled()
        ):
            return None
        copies = [a.clone() if isinstance(a, Tensor) else a for a in arguments]
        randomness, grad = Randomness(), torch.is_grad_enabled()
        try:
            outputs = self._graph.forward(*copies)
            acts = randomness.changed() or grad != torch.is_grad_enabled()
        finally:
            randomness.restore()
            torch.set_grad_enabled(grad)
        after = (copy for copy in copies if isinstance(copy, Tensor))
        if acts or not all(map(torch.equal, tensors, after)):
            return None
        return differentiable_outputs(copies, outputs)
