"""Notices, cheaply enough for every call, that a module is no longer what was traced or packed."""

from __future__ import annotations

import copy
import enum
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from convswap.frontend.capture.operations import CONVOLUTIONS
from convswap.frontend.capture.state import (
    BOOKKEEPING,
    containers,
    derived_weights,
    has_hooks,
    members,
    named_tensors,
)
from convswap.frontend.capture.structure import LITERALS
from convswap.frontend.capture.trace import Ref, Trace, short_name, sources_of
from convswap.frontend.module.stand_in import own_forward
from convswap.support.comparing import Fingerprint, checksum
from convswap.support.torch_internals import (
    GLOBAL_HOOKS,
    MODULE_TABLES,
    backward_hook_tables,
    child_table,
    hook_tables,
)


class Reach(enum.IntEnum):
    """How much of a model other code may hold, and so how much each call has to look at.

    Looking at everything would add up to a fifth to each call of a small network.
    """

    NOTHING = 0
    VALUES = 1  # tensors, and containers such as a configuration
    MODULES = 2


def reach_of(value: object) -> Reach:
    """What a holder of `value` could change."""
    if type(value) in LITERALS:
        return Reach.NOTHING
    held = [value, *(item for each, _ in containers(value) for item in members(each))]
    return Reach.MODULES if any(map(callable, held)) else Reach.VALUES


class Watch:
    """A module and everything in it, as they were at one moment."""

    def __init__(self, module: nn.Module, caches: Sequence[str]) -> None:
        modules = list(module.modules())
        self.training = any(each.training for each in modules)
        self.hooked = any(GLOBAL_HOOKS) or any(map(has_hooks, modules[1:]))
        self.hooked_backward = any(any(backward_hook_tables(each)) for each in modules[1:])
        found = list(containers(module, caches=caches))
        self.settings = [_settings(container, ignored) for container, ignored in found]
        self.settings += [_identity(own_forward(each)) for each in modules[1:]]
        hooks = [*(table for each in modules[1:] for table in hook_tables(each)), *GLOBAL_HOOKS]
        self._no_hooks = [table for table in hooks if not table]
        tables = [getattr(each, name) for each in modules for name in MODULE_TABLES]
        # Torch's hooks rebind a derived weight at each call, so its module's attributes never rest.
        attributes = [vars(each) for each in modules if not derived_weights(each)]
        self._modules = [*attributes, *filter(None, tables), *filter(None, hooks)]
        self._modules += [child_table(each) for each in modules if type(each) is nn.Sequential]
        own = {*map(id, tables), *(id(vars(each)) for each in modules)}
        self._values = [container for container, _ in found if id(container) not in own]
        self._module_copies = list(map(copy.copy, self._modules))
        self._value_copies = list(map(copy.copy, self._values))
        derived = {id(each.get(name)) for each, ignored in found for name in ignored}
        self.weights = {
            name: tensor for name, tensor in named_tensors(module) if id(tensor) not in derived
        }
        self._fingerprint = Fingerprint(list(self.weights.values()))

    def stale(self, reach: Reach) -> bool:
        """Every comparison runs in C, and stops at identity."""
        if reach is Reach.NOTHING:
            return False
        try:
            if reach is Reach.MODULES and (
                self._modules != self._module_copies or any(self._no_hooks)
            ):
                return True
            return self._fingerprint.changed() or self._values != self._value_copies
        except (RuntimeError, ValueError):  # a tensor or array was replaced, and `==` met it
            return True

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Of every value. Its first use must come before other code can reach the weights."""
        return {name: checksum([tensor]) for name, tensor in self.weights.items()}

    def same_weights(self, earlier: Watch) -> bool:
        """The same tensors, with the same values."""
        now, before = self.weights.values(), earlier.weights.values()
        if not all(map(operator.is_, now, before)):
            return False
        if "checksums" in vars(earlier):
            return self.checksums == earlier.checksums
        return not earlier._fingerprint.changed()


def _settings(container: Any, ignored: set[str]) -> Any:
    """The part of a container that a trace may have relied on."""
    if not isinstance(container, dict):
        return list(map(_setting, members(container)))
    skipped = ignored | BOOKKEEPING if MODULE_TABLES[0] in container else ()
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
    return _identity(value)


def _identity(value: object) -> tuple[int, object]:
    """The id decides before the value's own `==` can run, and holding the value keeps its id."""
    return id(value), value


class Calibrated:
    """A model's weights as they were when its ranges were found."""

    def __init__(self, model: nn.Module, traces: Sequence[Trace]) -> None:
        self._model = model
        read = {f"{t.path}.{n.target}".lstrip(".") for t in traces for n in t.nodes}
        # Python code may keep what it likes in other attributes.
        self._names = (read | model.state_dict().keys()) - {c for t in traces for c in t.caches}
        self.forget()
        self._checksums = self._now()

    def forget(self) -> None:
        """Read every value again when next asked."""
        self._latest: tuple[list[int], Fingerprint, dict[str, int]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def _now(self) -> dict[str, int]:
        """A model may have many graphs, which share one pass over its weights."""
        weights = {
            name: tensor
            for name, tensor in named_tensors(self._model)
            if name in self._names and tensor.is_floating_point() and tensor.is_leaf
        }
        identities = list(map(id, weights.values()))
        if self._latest is None or self._latest[0] != identities or self._latest[1].changed():
            checksums = {name: checksum([tensor]) for name, tensor in weights.items()}
            self._latest = identities, Fingerprint(list(weights.values())), checksums
        return self._latest[2]

    def lost(self, trace: Trace) -> frozenset[str]:
        """The weights of the trace's layers whose input depends on a weight that has changed.

        One that is outside the traced module may come before any of it.
        """
        now = self._now()
        changed = {name for name, before in self._checksums.items() if now.get(name) != before}
        prefix = f"{trace.path}." if trace.path else ""
        outside = any(not name.startswith(prefix) for name in changed)
        affected: set[Ref] = set()
        lost = set()
        for index, node in enumerate(trace.nodes):
            sources = sources_of(node)
            if node.op == "get_attr":
                own = prefix + node.target in changed
            else:
                own = outside if node.op == "placeholder" else not affected.isdisjoint(sources)
            if own:
                affected.add(Ref(index))
            layer = short_name(node.target).endswith((*CONVOLUTIONS, "linear"))
            if layer and sources[0] in affected:
                read = [trace.nodes[source.index] for source in sources[1:]]
                read += [trace.nodes[ref.index] for each in read for ref in sources_of(each)]
                lost |= {prefix + each.target for each in read if each.op == "get_attr"}
        return frozenset(lost)
