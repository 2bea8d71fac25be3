"""The CUDA back end: cuDNN and Triton kernels, with a whole region replayed as one CUDA graph."""

import contextlib
import gc
import threading
import warnings
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import metadata
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from convswap.backends import cuda as gpu
from convswap.backends.base import Backend, Timer, WeightStore
from convswap.backends.cuda import operators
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
        """Leaves out the cost of launching, as a replayed graph or a queue of kernels would."""
        call: Callable[[], object] = partial(routine, *inputs)
        if gpu.can_capture(self.device):
            with contextlib.suppress(RuntimeError):
                call = Recording(call)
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


# A CUDA graph replays a fixed-shape computation in one launch, instead of one for each kernel.

Result = TypeVar("Result")
Computation = Callable[[Sequence[Tensor]], list[Tensor]]

# CUDA allows a process one capture at a time.
_CAPTURING = threading.Lock()


class Recording(Generic[Result]):
    """The kernels that `call` launches on the current device. Each replay overwrites `result`.

    The owner must keep alive every tensor that `call` reads.
    """

    def __init__(self, call: Callable[[], Result]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        caller, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        with _CAPTURING, torch.cuda.stream(side):
            side.wait_stream(caller)
            # Libraries tune, compile and allocate on first use, none of which can be captured.
            call()
            side.synchronize()
            torch.cuda.empty_cache()  # a capture cannot reclaim memory itself
            # With no workspace to find, cuBLAS takes one from this graph's own memory.
            _forget_workspace()
            self.result = _capture(self._graph, call)
            _forget_workspace()

    def __call__(self) -> None:
        self._graph.replay()


def _capture(graph: torch.cuda.CUDAGraph, call: Callable[[], Result]) -> Result:
    with contextlib.ExitStack() as afterwards:
        # Collecting an old graph during a capture would invalidate the capture.
        if gc.isenabled():
            gc.disable()
            afterwards.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        afterwards.callback(graph.capture_end)
        return call()


def _forget_workspace() -> None:
    """Make torch let go of the current stream's cuBLAS workspace.

    It keeps one for each stream, and frees it whenever any graph of that stream is destroyed, even
    if another graph has its address. Destroying one on purpose is the only way to free just that
    workspace: torch's function for this frees every stream's, and so those of the user's graphs.
    """
    graph = torch.cuda.CUDAGraph()
    _capture(graph, torch.empty(1, device=torch.cuda.current_stream().device).zero_)
    graph.reset()


class Replay:
    """Runs one computation from its recording where the inputs have `shapes`, and else directly."""

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        self._shapes = [tuple(shape) for shape in shapes]
        self._lock = threading.Lock()
        self._recording: Recording[list[Tensor]] | None = None
        self._failed = False

    def __call__(self, compute: Computation, inputs: Sequence[Tensor]) -> list[Tensor]:
        first = inputs[0]
        fits = [x.shape for x in inputs] == self._shapes
        if self._failed or not fits or not gpu.can_capture(first.device):
            return compute(inputs)
        tf32 = gpu.uses_tf32(first.dtype, first.device)
        with self._lock, gpu.on_device(first.device):
            if self._recording is None and not self._failed:
                self._record(compute, inputs, tf32)
            if self._recording is not None and tf32 == self._tf32:
                return self._replay(self._recording, inputs)
        return compute(inputs)

    def _record(self, compute: Computation, inputs: Sequence[Tensor], tf32: bool) -> None:
        try:
            # Tensors made in inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                self._inputs = [x.clone() for x in inputs]
                self._tf32, self._finished = tf32, torch.cuda.Event()
                self._recording = Recording(lambda: compute(self._inputs))
        except RuntimeError as error:
            self._failed, self._inputs = True, []
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(f"convswap runs without a CUDA graph: {cause}", stacklevel=2)

    def _replay(self, recording: Recording[list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        # The buffers are shared, so a call on another stream waits, on the device, for the last.
        self._finished.wait()
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer.copy_(x)
        recording()
        outputs = [output.clone() for output in recording.result]
        self._finished.record()
        return outputs


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """The default stream cannot be captured. Memory is cached per stream, so there is only one."""
    return torch.cuda.Stream(device)
