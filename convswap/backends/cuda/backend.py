"""The CUDA back end: cuDNN and Triton kernels, with a whole region replayed as one CUDA graph."""

import contextlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from convswap.backends.base import Backend, Timer, WeightStore
from convswap.backends.cuda import device as gpu
from convswap.backends.cuda import operators
from convswap.backends.cuda.graphs import Replay, without_launch_cost
from convswap.backends.executable import Executable, Stage
from convswap.backends.implementation import Routine
from convswap.ir.dataflow import Dataflow
from convswap.ir.plan import Schedule


class CudaBackend(Backend):
    packages = (*Backend.packages, "convswap.backends.cuda")
    precisions = ("float16", "bfloat16")

    def operator_kernels(self, flow: Dataflow, value: int) -> dict[str, Callable[[], Routine]]:
        return operators.kernels(flow, value, self.device)

    def lower(
        self, flow: Dataflow, routines: Mapping[int, Routine], store: WeightStore | None = None
    ) -> Executable:
        return _Replayed(flow, super().lower(flow, routines).stages)

    def schedules(self, flow: Dataflow, batch: int, generated: bool) -> list[Schedule]:
        return [Schedule(), *[Schedule(cuda_graph=True)] * gpu.can_capture(self.device)]

    def seconds(self, call: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def timer(self, routine: Routine, inputs: Sequence[Tensor], shared: dict[Any, Any]) -> Timer:
        call = without_launch_cost(lambda: routine(*inputs), self.device.type)
        # A recording holds addresses only, so the timer must keep the routine's weights alive.
        return Timer(lambda kept=routine: self.seconds(call), inputs)  # type: ignore[misc]

    def activated(self) -> contextlib.AbstractContextManager[object]:
        return gpu.on_device(self.device)

    def uses_tf32(self, dtype: torch.dtype) -> bool:
        return gpu.uses_tf32(dtype, self.device)

    def is_fast_in(self, precision: str) -> bool:
        return (
            gpu.has_tensor_float(self.device) if precision == "bfloat16" else precision == "float16"
        )

    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def fingerprint(self) -> object:
        triton = [each.version for each in metadata.distributions(name="triton")]
        libraries = (torch.backends.cudnn.version(), triton)
        return super().fingerprint(), libraries, self.uses_tf32(torch.float32)


class _Replayed(Executable):
    def __init__(self, flow: Dataflow, stages: Sequence[Stage]) -> None:
        super().__init__(flow, stages)
        inputs = range(flow.region.input_count)
        self._replay = Replay([(flow.batch, *flow.types[value].shape) for value in inputs])

    def __call__(
        self,
        inputs: Sequence[Tensor],
        schedule: Schedule,
        counters: array | None = None,
        seconds: dict[int, float] | None = None,
    ) -> list[Tensor]:
        if schedule.cuda_graph and seconds is None:
            return self._replay(lambda tensors: self(tensors, Schedule()), inputs)
        return super().__call__(inputs, schedule, counters, seconds)
