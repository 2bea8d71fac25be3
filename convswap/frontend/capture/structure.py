"""Nested arguments and results, split into their tensors and the structure around them."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Values that cannot change, and so can be written into a graph.
LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Structure(NamedTuple):
    """A container with its children, a slot for a leaf, or any other value, kept as it is."""

    form: str  # "slot", "value", "sequence", "mapping" or "record"
    kind: Any = None  # the type of the container or value
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    value: Any = None

    def fill(self, leaves: Iterator[Any]) -> Any:
        """The original object again, with `leaves` in its slots."""
        if self.form == "slot":
            return next(leaves)
        if self.form == "value":
            return self.value
        children = [child.fill(leaves) for child in self.children]
        if self.form == "sequence":
            return self.kind(*children) if hasattr(self.kind, "_fields") else self.kind(children)
        items = dict(zip(self.keys, children, strict=True))
        if self.form == "mapping":
            # Hugging Face's outputs are mappings and dataclasses at once.
            return self.kind(items) if self.kind in (dict, OrderedDict) else self.kind(**items)
        record = object.__new__(self.kind)  # __post_init__ has had its effect already
        for name, child in items.items():
            object.__setattr__(record, name, child)
        return record

    def values(self) -> Iterator[Any]:
        """Everything that is neither a container nor a leaf."""
        if self.form == "value":
            yield self.value
        for child in self.children:
            yield from child.values()

    def opaque_types(self) -> list[str]:
        """The types of the values that could hide tensors or change."""
        plain = (*LITERALS, enum.Enum)
        return [type(value).__name__ for value in self.values() if not isinstance(value, plain)]


SLOT = Structure("slot")


class Parts(tuple[Any, ...]):
    """What `split` or the like gives while it is traced. It tells `used` how much was looked at.

    That is the number of leading parts, or None for anything that depends on how many there are.
    """

    used: Callable[[int | None], None]

    def __getitem__(self, index: Any) -> Any:
        self.used(index + 1 if type(index) is int and index >= 0 else None)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self.used(None)
        return super().__iter__()

    def __len__(self) -> int:
        self.used(None)
        return super().__len__()

    def __add__(self, other: Any) -> Any:
        return (*self, *other)

    def __radd__(self, other: Any) -> Any:
        return (*other, *self)

    def __mul__(self, times: Any) -> Any:
        return tuple(self) * times

    __rmul__ = __mul__


def flatten(tree: Any, leaf: type | tuple[type, ...] = Tensor) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _visit(tree, leaf, leaves)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.fill(map(function, leaves))


def _visit(tree: Any, leaf: type | tuple[type, ...], leaves: list[Any]) -> Structure:
    if isinstance(tree, leaf):
        leaves.append(tree)
        return SLOT
    kind = tuple if type(tree) is Parts else type(tree)
    items: dict[Any, Any]
    if kind in (tuple, list, torch.Size) or (isinstance(tree, tuple) and _is_named(kind)):
        return Structure("sequence", kind, (), tuple(_visit(item, leaf, leaves) for item in tree))
    if kind in (dict, OrderedDict) or (isinstance(tree, dict) and dataclasses.is_dataclass(kind)):
        form, items = "mapping", dict(tree.items())
    elif dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if hasattr(tree, field.name)]
        names = dict.fromkeys([*fields, *getattr(tree, "__dict__", ())])
        form, items = "record", {name: getattr(tree, name) for name in names}
    else:
        return Structure("value", kind, value=tree)
    children = tuple(_visit(item, leaf, leaves) for item in items.values())
    return Structure(form, kind, tuple(items), children)


def _is_named(kind: type) -> bool:
    """Whether this is a namedtuple, or one of torch's, such as the result of `max`."""
    return hasattr(kind, "_fields") or hasattr(kind, "n_fields")


PLAIN_TENSORS = (Tensor, nn.Parameter)
# What a class may define without changing the result of any operation.
_HARMLESS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__annotations__"),
    *("__firstlineno__", "__static_attributes__", "__new__", "__init__", "__repr__", "__str__"),
    *("__deepcopy__", "__reduce_ex__"),
}
# These override `__torch_function__`, but only to choose the class of a result.
_TORCHVISION = "torchvision.tv_tensors."


def is_label(tensor: Tensor) -> bool:
    """A model could read an instance's own attributes, which no trace would notice."""
    return _only_labels(type(tensor)) and not vars(tensor)


@functools.lru_cache(maxsize=256)
def _only_labels(kind: type) -> bool:
    added = (each for each in kind.__mro__ if each not in Tensor.__mro__)
    return not any(
        hasattr(Tensor, name)
        for each in added
        if not each.__module__.startswith(_TORCHVISION)
        for name in vars(each).keys() - _HARMLESS
    )


def unlabelled(tensor: Tensor) -> Tensor:
    plain = type(tensor) in PLAIN_TENSORS or not is_label(tensor)
    return tensor if plain else tensor.as_subclass(Tensor)
