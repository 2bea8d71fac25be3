"""What an engine provides."""

from __future__ import annotations

import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from convswap.frontend.capture.structure import flatten
from convswap.support.errors import InputError

# One forward pass on a fixed NCHW input, any conversion of its layout included.
Run = Callable[[], object]


class Engine(ABC):
    """Made once per model, so that exports are shared among batch sizes."""

    name: str
    is_peer: bool = True
    # Whether it differs from the model on purpose, so that an error does not disqualify it.
    lossy: bool = False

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


def import_peer(module: str) -> ModuleType:
    """Import with telemetry off. Some peers report the import itself."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    # Older OpenVINO ignores that variable, but uses a silent stub if this import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{error}; install convswap's `bench` extra") from error
