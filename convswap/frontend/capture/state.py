"""The Python state of a model: finding it, noticing that it changed, and putting it back."""

import contextlib
import logging
import random
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from convswap.frontend.capture.structure import LITERALS
from convswap.support.torch_internals import (
    HOOK_TABLES,
    MODULE_TABLES,
    buffer_table,
    forward_hooks,
    forward_pre_hooks,
    masked_name,
    parameter_table,
    write_count,
)

# nn.Module's own bookkeeping, and the slot where a graph stands in for the class's `forward`.
BOOKKEEPING = frozenset({*vars(nn.Module()), "forward"}) - set(MODULE_TABLES)
_CONTAINERS = (dict, list, set, deque)
# These hooks only gather values for the model's own result, so a trace can stand in for them.
_TRACEABLE_HOOKS = {"transformers.utils.output_capturing", "transformers.utils.generic"}
_NOT_STATE = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType),
    *(Tensor, torch.fx.Graph, logging.Logger),
)


def derived_weight(hook: object) -> str | None:
    """The attribute that one of torch's own hooks computes from other weights before each call."""
    if isinstance(hook, BasePruningMethod):
        return masked_name(hook)
    return hook.name if isinstance(hook, WeightNorm | SpectralNorm) else None


def derived_weights(module: nn.Module) -> set[str]:
    return {name for hook in forward_pre_hooks(module).values() if (name := derived_weight(hook))}


def has_hooks(module: nn.Module) -> bool:
    """Whether user code runs around this module's `forward`."""
    before = forward_pre_hooks(module).values()
    homes = {getattr(hook, "__module__", "") for hook in forward_hooks(module).values()}
    return not (homes <= _TRACEABLE_HOOKS and all(map(derived_weight, before)))


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes."""
    for path, each in module.named_modules():
        tables = (parameter_table(each), buffer_table(each), vars(each))
        for name, value in (item for table in tables for item in table.items()):
            if isinstance(value, Tensor):
                yield f"{path}.{name}" if path else name, value


def place_of(module: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dictionary that holds the plain attribute with this dotted name, and its key there."""
    path, _, key = name.rpartition(".")
    return vars(module.get_submodule(path)), key


def containers(
    module: Any, also: Iterable[Any] = (), caches: Iterable[str] = ()
) -> Iterator[tuple[Any, set[str]]]:
    """Every mutable container that holds the module's state, and the keys in it that do not count.

    Other objects are opened one level deep: enough for a configuration, and short of everything
    that a trainer leads to. The attributes named in `caches` do not count.
    """
    cached: dict[int, set[str]] = defaultdict(set)
    for name in caches:
        with contextlib.suppress(AttributeError):  # its module has been removed
            table, key = place_of(module, name)
            cached[id(table)].add(key)
    seen: set[int] = set()
    pending: list[tuple[Any, bool]] = [(item, True) for item in (module, *also)]
    while pending:
        item, open_objects = pending.pop()
        if type(item) in LITERALS or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, nn.Module):
            yield vars(item), derived_weights(item) | cached[id(vars(item))]
            skipped = BOOKKEEPING | cached[id(vars(item))]
            own = (value for key, value in vars(item).items() if key not in skipped)
            pending += [(value, True) for value in own]
        elif isinstance(item, (*_CONTAINERS, tuple)):
            if not isinstance(item, tuple):
                yield item, set()
            pending += [(value, open_objects) for value in members(item)]
        elif open_objects and hasattr(item, "__dict__") and not isinstance(item, _NOT_STATE):
            pending.append((vars(item), False))


def members(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


class Snapshot:
    """Attributes, containers and buffers as they are now. Parameters are not copied."""

    def __init__(self, module: nn.Module, also: Iterable[Any] = ()) -> None:
        self._containers = {
            id(each): (each, dict(each) if isinstance(each, dict) else list(each), ignored)
            for each, ignored in containers(module, also)
        }
        # A flag that says "my hooks are installed" must not be put back without them.
        # `modules()` would make an optimised model check itself in the calls that are timed.
        attributes = [each for each, _, _ in self._containers.values() if type(each) is dict]
        tables = [each[name] for each in attributes for name in HOOK_TABLES if name in each]
        self._containers |= {id(table): (table, dict(table), set()) for table in tables}
        self._tensors = {
            id(value): (value, write_count(value), value.detach().clone())
            for _, saved, _ in self._containers.values()
            for value in members(saved)
            if type(value) is Tensor and not value.is_inference()
        }

    def changed(self, within: nn.Module | None = None) -> bool:
        """Whether anything has, or with `within`, anything that this submodule holds."""
        part = self if within is None else Snapshot(within)
        containers = (self._containers[key] for key in part._containers if key in self._containers)
        tensors = (self._tensors[key] for key in part._tensors if key in self._tensors)
        return any(_differs(*entry) for entry in containers) or any(
            write_count(tensor) != version for tensor, version, _ in tensors
        )

    def restore(self) -> None:
        for container, saved, _ in self._containers.values():
            if _differs(container, saved, set()):
                container.clear()
                (container.extend if hasattr(container, "extend") else container.update)(saved)
        for tensor, version, values in self._tensors.values():
            if write_count(tensor) != version and tensor.shape == values.shape:
                tensor.detach().copy_(values)


def _differs(container: Any, saved: Any, ignored: set[str]) -> bool:
    if len(container) != len(saved):
        return True
    if not isinstance(container, dict):
        return not all(map(same_value, container, saved))
    return not all(
        key in ignored or (key in container and same_value(container[key], value))
        for key, value in saved.items()
    )


def same_value(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in LITERALS and a == b)


class Randomness:
    """The state of Python's, NumPy's and torch's global generators."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def changed(self) -> bool:
        now = Randomness()
        return not (
            self._python == now._python
            and all(map(np.array_equal, self._numpy, now._numpy))
            and all(map(torch.equal, (self._cpu, *self._cuda), (now._cpu, *now._cuda)))
        )

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda:
            torch.cuda.set_rng_state_all(self._cuda)


@contextlib.contextmanager
def trial(module: nn.Module) -> Iterator[None]:
    """Calls made inside run without gradients, and leave no mark on the model or the generators."""
    snapshot, randomness = Snapshot(module), Randomness()
    try:
        with torch.no_grad():
            yield
    finally:
        snapshot.restore()
        randomness.restore()
