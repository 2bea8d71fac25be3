"""Finds the int8 layers whose calibration no longer holds, after some weights have changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from convswap.frontend.capture.operations import CONVOLUTIONS
from convswap.frontend.capture.state import named_tensors
from convswap.frontend.capture.trace import Ref, Trace, short_name, sources_of
from convswap.support.checksum import Fingerprint, checksum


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
            if short_name(node.target) in (*CONVOLUTIONS, "linear") and sources[0] in affected:
                read = (trace.nodes[source.index] for source in sources[1:])
                lost |= {prefix + each.target for each in read if each.op == "get_attr"}
        return frozenset(lost)
