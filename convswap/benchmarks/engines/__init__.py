"""Ways to run a whole model: convswap, and the peers that it is compared with."""

import importlib
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from convswap.frontend.capture.structure import flatten
from convswap.support.errors import InputError

# One forward pass on a fixed NCHW input, any conversion of its layout included.
Run = Callable[[], object]
_IDLE_SLICE, _LONGEST_SETTLE = 0.01, 0.5


class Engine(ABC):
    """Made once per model, so that exports are shared among batch sizes."""

    name: str
    is_peer: bool = True
    # Whether it differs from the model on purpose, so that an error does not disqualify it.
    lossy: bool = False
    # None is the model's own. convswap's rivals are the peers of its precision.
    precision: str | None = None
    # Whether a run sees what has been written into `x` since `variants`.
    rereads_input: bool = True

    @abstractmethod
    def variants(self, x: Tensor) -> dict[str, Run]:
        """The configurations that may be this engine's fastest on `x`, by description."""

    def details(self, x: Tensor) -> dict[str, object]:
        """More for the results' row, about the variants last made."""
        return {}


class TensorOutputs(nn.Module):
    """`model` with its outputs as a flat tuple of tensors, which every exporter takes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(output_tensors(self.model(x)))


def output_tensors(output: object) -> list[Tensor]:
    leaves, _ = flatten(output, (Tensor, np.ndarray))
    return [leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf) for leaf in leaves]


def require_cpu_float32(name: str, x: Tensor) -> None:
    if x.device.type != "cpu" or x.dtype != torch.float32:
        raise InputError(f"{name} is compared in float32 on the CPU only")


@contextmanager
def timed_quantizing() -> Iterator[dict[str, object]]:
    """Gives fields for the results' row, which are filled when the block ends."""
    fields: dict[str, object] = {}
    start, used = time.perf_counter(), time.process_time()
    yield fields
    fields["quantize_seconds"] = time.perf_counter() - start
    fields["quantize_cpu_seconds"] = time.process_time() - used


def wait_until_idle() -> None:
    """Sleep until no thread of this process spins, as each engine's do for a while after a call."""
    deadline = time.perf_counter() + _LONGEST_SETTLE
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_IDLE_SLICE)
        if time.process_time() - used < _IDLE_SLICE / 4:
            return


def import_peer(module: str) -> ModuleType:
    """Import with telemetry off. Some peers report the import itself."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    os.environ["NNCF_CI"] = "1"
    # Older OpenVINO ignores its variable, but uses a silent stub if this import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{error}; install convswap's `bench` extra") from error
