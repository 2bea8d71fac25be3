"""Every back end's implementations by name, whichever device this machine has."""

import torch

from convswap.backends.base import Backend
from convswap.backends.cpu.backend import cpu_backend
from convswap.backends.cuda.backend import CudaBackend
from convswap.backends.devices import BACKENDS, backend_for
from convswap.ir.plan import Choice


def implementations(target=None):
    on_gpu = (each for each in backend_for("cuda").implementations if _is_cuda(each))
    return [*cpu_backend(target).implementations, *on_gpu]


def find(name, method, target=None):
    first = [] if target else backend_for("cpu").implementations
    return next(
        i for i in (*first, *implementations(target)) if (i.name, i.method) == (name, method)
    )


def accepting(name, spec, options=None, target=None):
    backend = cpu_backend(target) if target else backend_for(spec.device)
    return backend.accepting(name, spec, options)


def build_routine(implementation, spec, weight, bias, tiling):
    target = getattr(implementation, "target", None)
    backend = backend_for("cuda") if _is_cuda(implementation) else cpu_backend(target)
    choice = Choice(implementation.name, implementation.method, tiling)
    return backend.build(choice, spec, weight, bias)


def _is_cuda(implementation):
    return ".cuda." in type(implementation).__module__


class CudaOnTheHost(CudaBackend):
    """The CUDA back end on CPU tensors, for Triton's interpreter and for simulated graphs."""

    asynchronous = False
    seconds, hardware, fingerprint = Backend.seconds, Backend.hardware, Backend.fingerprint


def use_target(monkeypatch, target):
    monkeypatch.setitem(BACKENDS, "cpu", lambda _: cpu_backend(target))


def use_cuda_on_the_host(monkeypatch):
    backend = CudaOnTheHost(torch.device("cpu"))
    monkeypatch.setitem(BACKENDS, "cpu", lambda _: backend)
