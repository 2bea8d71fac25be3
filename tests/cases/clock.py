"""A simulated clock for the CPU back end, so that plans are quick to make and always the same."""

import weakref
import zlib

from convswap.backends.base import Compiler, Timer
from convswap.backends.cpu.backend import CpuBackend
from convswap.backends.implementation import density_of
from convswap.frontend.module.wrapper import OptimizedModel, narrow_layers
from convswap.ir.ops.base import Operation

MULTIPLY_ADDS_A_SECOND = {"float32": 1e10, "bfloat16": 2e10, "int8": 8e10}
# Long enough for a model to be timed in single calls.
MODEL_SECONDS = {"eager": 0.4, "exact": 0.2, "narrow": 0.1}


def simulate_clock(monkeypatch):
    """Generated kernels beat torch. Which of them wins varies from one layer to the next."""
    build, compiler, fingerprint = CpuBackend.build, CpuBackend.compiler, CpuBackend.fingerprint
    costs = weakref.WeakKeyDictionary()

    def build_and_cost(backend, choice, spec, weight, bias):
        routine = build(backend, choice, spec, weight, bias)
        work = backend.find(choice).multiply_adds(spec, density_of(weight), choice.tiling)
        luck = 1 + zlib.crc32(repr((choice, spec)).encode()) % 1000 / 1000
        seconds = luck * max(work, 1) / MULTIPLY_ADDS_A_SECOND.get(spec.precision, 1e10)
        costs[routine] = seconds * (1 if backend.is_generated(choice) else 100)
        return routine

    def timer(backend, routine, inputs, shared):
        if isinstance(routine, Operation):
            return Timer(lambda: 1e-5, inputs)
        seconds = costs.get(routine, 1e-6)
        return Timer(lambda: seconds, inputs)

    def seconds(backend, call):
        if call not in costs:
            call()  # once, for whatever calling does to a model
            costs[call] = MODEL_SECONDS[_kind_of(getattr(call, "func", None))]
        return costs[call]

    def in_this_process(backend, in_background=False):
        """The other test processes have the other processors."""
        return compiler(backend, in_background=True) if in_background else Compiler()

    monkeypatch.setattr(CpuBackend, "build", build_and_cost)
    monkeypatch.setattr(CpuBackend, "timer", timer)
    monkeypatch.setattr(CpuBackend, "seconds", seconds)
    monkeypatch.setattr(CpuBackend, "prepare_caches", lambda *_: None)
    monkeypatch.setattr(CpuBackend, "compiler", in_this_process)
    monkeypatch.setattr(CpuBackend, "fingerprint", lambda self: ("simulated", fingerprint(self)))


def time_narrow_models_at(monkeypatch, seconds):
    """From 0.2 up, they gain nothing over an exact one."""
    monkeypatch.setitem(MODEL_SECONDS, "narrow", seconds)


def _kind_of(model):
    if not isinstance(model, OptimizedModel):
        return "eager"
    return "narrow" if narrow_layers(model) else "exact"
