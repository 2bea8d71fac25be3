"""The back end for each kind of device."""

from collections.abc import Callable
from functools import cache

import torch

from convswap.backends.base import Backend
from convswap.backends.cpu.backend import cpu_backend
from convswap.backends.cuda.backend import CudaBackend

BACKENDS: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": lambda _: cpu_backend(),
    "cuda": cache(CudaBackend),
}
_plain = cache(Backend)


def backend_for(device: torch.device | str) -> Backend:
    """The same object, for as long as the device and the number of threads stay the same."""
    device = torch.device(device)
    return BACKENDS.get(device.type, _plain)(device)
