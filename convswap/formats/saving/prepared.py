"""What a checked `load` worked out, kept in the cache for the next load of that very file.

An entry is a pickle. It is trusted as far as the machine code that lies beside it.
"""

import contextlib
import pickle
from typing import NamedTuple

from torch import nn

from convswap.backends.base import Backend
from convswap.backends.implementation import Routine
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.trace import Trace
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    assemble,
    graphs_of,
    hand_over,
    runners_of,
)
from convswap.runtime.building import Prebuilt
from convswap.support import cache
from convswap.tuning.timing_cache import full_key

_SECTION = "models"
_MOST_BYTES = cache.MOST_BYTES * 2 // 3


class Prepared(NamedTuple):
    traces: list[Trace]
    plans: list[Plans]
    routines: dict[tuple[int, int, int], dict[int, Routine]]  # by trace, region and plan

    def assembled(self, model: nn.Module, call: Example) -> OptimizedModel:
        fast, backend = assemble(model, self.traces, self.plans, call), call.backend
        store = backend.weight_store()
        hand_over(fast, {k: Prebuilt(backend, store.place(r)) for k, r in self.routines.items()})
        return fast


def recall(checksum: str, backend: Backend) -> Prepared | None:
    stored = cache.read(_SECTION, full_key(backend, checksum))
    return None if stored is None else pickle.loads(stored)


def remember(checksum: str, fast: OptimizedModel, backend: Backend) -> None:
    """`fast` has passed its checks, so the kernels that it has built are right."""
    routines = {
        (*place, number): built
        for place, runner in runners_of(fast).items()
        for number, built in runner.planned_kernels().items()
    }
    graphs = graphs_of(fast)
    entry = Prepared([each.trace for each in graphs], [each.plans for each in graphs], routines)
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        if routines and len(payload := pickle.dumps(entry)) <= _MOST_BYTES:
            cache.write(_SECTION, full_key(backend, checksum), payload)
