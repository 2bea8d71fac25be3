"""What one module's `forward` does, as plain data from which its fx graph is made."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.operations import function_named
from convswap.frontend.capture.outside import OutsideState
from convswap.frontend.capture.structure import LITERALS, SLOT, Structure, flatten

CHECKS = ("convswap.expect", "torch._assert")
SIZE_READS = ("size", "numel", "dim")


@dataclass(frozen=True)
class Ref:
    """The result of an earlier node."""

    index: int


@dataclass(frozen=True)
class TracedTensor:
    """A node's tensor, as it was on the example."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False
    shares: bool = False  # it may be a view of an argument
    writes: bool = False  # it is the first argument, changed in place

    @classmethod
    def of(cls, tensor: Tensor, shares: bool = False, writes: bool = False) -> TracedTensor:
        channels_last = tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
        return cls(tuple(tensor.shape), tensor.dtype, channels_last, shares, writes)


@dataclass(frozen=True)
class TracedNode:
    """One fx node, as plain data."""

    op: str
    target: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    tensor: TracedTensor | None = None
    scope: str = ""  # for a convolution or a linear layer, the module that called it


class TensorType(NamedTuple):
    rank: int
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Signature:
    """The calls that a trace holds for: all is as in the example but the tensors' sizes."""

    positional: tuple[str, ...]
    defaults: dict[str, Any]
    arguments: Structure
    types: tuple[TensorType, ...]

    @classmethod
    def of(
        cls, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Signature:
        parameters = inspect.signature(forward).parameters.values()
        positional = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        defaults = {p.name: p.default for p in parameters if _is_constant(p.default)}
        tensors, arguments = flatten(_by_name(positional, defaults, args, kwargs))
        types = tuple(TensorType(each.dim(), each.dtype, each.device) for each in tensors)
        return cls(positional, defaults, arguments, types)

    @cached_property
    def _one_tensor(self) -> bool:
        return self.arguments.keys == self.positional[:1] and self.arguments.children == (SLOT,)

    def tensors(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor] | None:
        """The tensors in the placeholders' order, or None if the other arguments differ."""
        if not kwargs and len(args) == 1 and self._one_tensor and type(args[0]) is Tensor:
            return [args[0]]
        tensors, arguments = flatten(_by_name(self.positional, self.defaults, args, kwargs))
        return tensors if arguments == self.arguments else None

    def shortest(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """The same call, without the keywords and last arguments that are at their defaults."""
        given = _by_name(self.positional, self.defaults, args, kwargs)
        while 0 < len(args) <= len(self.positional) and self.positional[len(args) - 1] not in given:
            args = args[:-1]
        return args, {name: value for name, value in kwargs.items() if name in given}

    def differing(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
        """The names of the arguments that are not as in the example."""
        _, given = flatten(_by_name(self.positional, self.defaults, args, kwargs))
        a, b = (dict(zip(s.keys, s.children, strict=True)) for s in (given, self.arguments))
        return [name for name in a | b if a.get(name) != b.get(name)]


def _by_name(
    positional: tuple[str, ...],
    defaults: dict[str, Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> dict[str, Any]:
    """One form for all the ways to spell a call."""
    named = dict(zip(positional, args, strict=False))
    if len(args) > len(positional):
        named["*"] = args[len(positional) :]
    for name, value in kwargs.items():
        named[f"{name} again" if name in named else name] = value
    return {
        name: value
        for name, value in sorted(named.items())
        if not (name in defaults and _is_default(value, defaults[name]))
    }


def _is_constant(default: Any) -> bool:
    """Whether it can neither change nor hide a tensor."""
    if isinstance(default, tuple):
        return all(map(_is_constant, default))
    functions = (enum.Enum, BuiltinFunctionType, FunctionType)
    named = isinstance(default, functions) and "<" not in getattr(default, "__qualname__", "")
    return type(default) in LITERALS or named


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and flatten(value) == flatten(default)


@dataclass(frozen=True)
class Trace:
    """The `forward` of the module at `path`. It has no side effects and calls no Python."""

    path: str
    nodes: tuple[TracedNode, ...]
    signature: Signature
    result: Structure
    # Attributes in which `forward` keeps what follows from sizes. The trace does without them.
    caches: tuple[str, ...] = ()
    # If it holds for one size alone, that of each input without its batch. Calls at other sizes go
    # on to the general traces.
    sizes: tuple[tuple[int, ...], ...] = ()
    outside: OutsideState = field(default_factory=OutsideState, compare=False, repr=False)

    def graph(self) -> fx.Graph:
        """A new graph. Each of its nodes has its `TracedNode` in `meta["traced"]`."""
        graph = fx.Graph()
        made: list[fx.Node] = []
        for index, traced in enumerate(self.nodes):
            args, kwargs = map_refs(lambda ref: made[ref.index], (traced.args, traced.kwargs))
            calls = traced.op == "call_function"
            target = function_named(traced.target) if calls else traced.target
            name = f"{short_name(traced.target).strip('_') or 'value'}_{index}"
            made.append(graph.create_node(traced.op, target, args, kwargs, name))
            made[-1].meta["traced"] = traced
        return graph


def image_sizes(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensor.shape[1:]) for tensor in tensors)


def needed_nodes(nodes: Sequence[TracedNode]) -> tuple[TracedNode, ...]:
    """The nodes that the result or a check needs, renumbered."""
    needed: set[Ref] = set()
    for index, node in reversed(list(enumerate(nodes))):
        acts = node.target in CHECKS or (node.tensor is not None and node.tensor.writes)
        if acts or node.op in ("placeholder", "output") or Ref(index) in needed:
            needed.update([Ref(index), *sources_of(node)])
    kept = sorted(ref.index for ref in needed)
    renumbered = {Ref(old): Ref(new) for new, old in enumerate(kept)}.__getitem__
    return tuple(
        replace(s, args=map_refs(renumbered, s.args), kwargs=map_refs(renumbered, s.kwargs))
        for s in (nodes[index] for index in kept)
    )


def sources_of(node: TracedNode) -> list[Ref]:
    return leaves_in((node.args, node.kwargs), Ref)


def leaves_in(argument: Any, kind: type) -> list[Any]:
    leaves: list[Any] = []
    map_argument(leaves.append, argument)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def map_refs(function: Callable[[Ref], Any], argument: Any) -> Any:
    return map_argument(lambda leaf: function(leaf) if type(leaf) is Ref else leaf, argument)


def map_argument(function: Callable[[Any], Any], argument: Any) -> Any:
    """Apply `function` inside the containers that torch's operations take."""
    if isinstance(argument, tuple | list):
        items = [map_argument(function, item) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    if isinstance(argument, dict):
        return {key: map_argument(function, item) for key, item in argument.items()}
    if isinstance(argument, slice):
        return slice(*map_argument(function, (argument.start, argument.stop, argument.step)))
    return function(argument)


def short_name(target: str) -> str:
    return target.rpartition(".")[2]


def attribute(module: nn.Module, path: str) -> Any:
    return reduce(getattr, path.split("."), module) if path else module
