"""Notices, cheaply enough for every call, that a module is no longer what was traced or packed."""

from __future__ import annotations

import copy
import operator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from convswap.graph.state import BOOKKEEPING, containers, has_hooks, members, named_tensors
from convswap.graph.structure import LITERALS

_VERSION = operator.attrgetter("_version")
GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)


class Watch:
    """A module and everything in it, as they were at one moment."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self.training = any(each.training for each in modules)
        self.hooked = any(GLOBAL_HOOKS) or any(map(has_hooks, modules[1:]))
        found = list(containers(module))
        self.settings = [_settings(container, ignored) for container, ignored in found]
        hooks = [t for each in modules[1:] for t in (each._forward_hooks, each._forward_pre_hooks)]
        hooks += GLOBAL_HOOKS
        self._empty = [table for table in hooks if not table]
        unused = {id(t) for m in modules for t in (m._parameters, m._buffers) if not t}
        unused |= {
            id(m._modules) for m in modules if not m._modules and type(m) is not nn.Sequential
        }
        # Torch's hooks rebind a derived weight at each call, so its module's attributes never rest.
        self._containers = [c for c, ignored in found if not ignored and id(c) not in unused]
        self._containers += [table for table in hooks if table]
        self._copies = list(map(copy.copy, self._containers))
        derived = {id(each.get(name)) for each, ignored in found for name in ignored}
        self._tensors = [
            tensor
            for _, tensor in named_tensors(module)
            if id(tensor) not in derived and not tensor.is_inference()
        ]
        self._versions = list(map(_VERSION, self._tensors))

    def stale(self) -> bool:
        """Every comparison runs in C, and stops at identity."""
        try:
            return (
                self._containers != self._copies
                or any(self._empty)
                or list(map(_VERSION, self._tensors)) != self._versions
            )
        except (RuntimeError, ValueError):  # a tensor or array was replaced, and `==` met it
            return True

    def same_weights(self, other: Watch) -> bool:
        return self._versions == other._versions and all(
            map(operator.is_, self._tensors, other._tensors)
        )


def _settings(container: Any, ignored: set[str]) -> Any:
    """The part of a container that a trace may have relied on."""
    if not isinstance(container, dict):
        return list(map(_setting, members(container)))
    skipped = ignored | BOOKKEEPING if "_modules" in container else ()
    return {key: _setting(value) for key, value in container.items() if key not in skipped}


def _setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if type(value) is tuple:
        return tuple(map(_setting, value))
    if type(value) in LITERALS:
        return repr(value)
    if isinstance(value, nn.Module | dict | list | set):
        return type(value)  # its contents are another container's
    return _Same(value)


class _Same:
    """Equal to itself alone, whatever the value's own `==` does."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value
