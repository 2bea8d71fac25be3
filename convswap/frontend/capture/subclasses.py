"""Subclasses of `Tensor` that only label their values, and so can be computed on as plain ones."""

from __future__ import annotations

import functools

from torch import Tensor, nn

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
