"""The CPU back end: generated kernels, joined into programs, beside torch's own routines."""

import math
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import llvmlite
import torch
from torch import Tensor

from convswap.backends.base import Backend, Compiler, GeneralLayer, Timer, WeightStore
from convswap.backends.cpu.arena import images_in_cache, opening, takes_whole_batch
from convswap.backends.cpu.codegen.dot import picking_span
from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import aligned_copies
from convswap.backends.cpu.codegen.target import CPU_INFO, Target, host_target
from convswap.backends.cpu.codegen.workers import CompilerPool, CompilerThread
from convswap.backends.cpu.kernels import any_size
from convswap.backends.cpu.kernels.generated import ForTarget
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.backends.cpu.loading import (
    ConstantStore,
    LoadedProgram,
    NativeRoutine,
    release_workspaces,
)
from convswap.backends.cpu.lowering import stages_of
from convswap.backends.executable import Executable
from convswap.backends.implementation import Implementation, Routine, TypedRoutine
from convswap.backends.torch.library import OneDnn, onednn_routine, reorder_for_onednn
from convswap.ir.dataflow import Dataflow
from convswap.ir.plan import Choice, Schedule
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.support import listed
from convswap.support.threads import quota_warning
from convswap.support.torch_internals import cpu_has_bfloat16

_MOST_ELEMENTS = 2**30  # lane masks count in 32 bits
# Breaking a segment also costs Python, copies and cold caches, so torch must win clearly.
_TORCH_LEAD, _BREAK_SECONDS = 3.0, 500e-6
_WARM_UP_REPEATS = 50_000  # about 0.1 ms


def cpu_backend(target: Target | None = None) -> "CpuBackend":
    """For this processor and its present threads, unless another target is given."""
    return _backend(target or host_target())


class CpuBackend(Backend):
    packages = (*Backend.packages, "convswap.backends.cpu.kernels")
    precisions = ("int8", "bfloat16")
    weight_store = ConstantStore
    asynchronous = False
    generates_narrow_layers = has_general_layers = runs_whole_models = True

    def __init__(self, target: Target) -> None:
        super().__init__(torch.device("cpu"))
        self.target, self.torch_gains_from_bfloat16 = target, cpu_has_bfloat16()

    def _make(self, kind: type[Implementation]) -> Implementation:
        return kind(self.target) if issubclass(kind, ForTarget) else kind()

    def build(self, choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> Routine:
        built: Routine | PackedKernel = super().build(choice, spec, weight, bias)
        return NativeRoutine(built) if isinstance(built, PackedKernel) else built

    @cached_property
    def generators(self) -> list[OperatorKernel]:
        return listed("convswap.backends.cpu.kernels.operators", "KERNELS")

    def operator_kernels(self, flow: Dataflow, value: int) -> dict[str, Callable[[], Routine]]:
        operation, shapes = flow.operations[value], flow.input_shapes(value)
        largest = max(map(math.prod, [*shapes, flow.types[value].shape]))
        if flow.dtype != torch.float32 or largest >= _MOST_ELEMENTS or flow.is_alias(value):
            return {}

        def build(generator: OperatorKernel) -> Routine:
            b = KernelBuilder(self.target, flow.input_types(value), flow.types[value])
            return NativeRoutine(generator.generate(operation, b))

        return {
            each.name: partial(build, each)
            for each in self.generators
            if isinstance(operation, each.operator) and each.decline(operation, shapes) is None
        }

    def general_layer(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> GeneralLayer:
        """oneDNN gets only grouped layers, whose weights are small.

        The order in which it wants weights changes with the size, and from one such order to
        another it can take 40 times as long as to convolve.
        """
        if any_size.takes(spec):
            return any_size.layer(spec, weight, bias, self.target)
        has_onednn = torch.backends.mkldnn.enabled and OneDnn().decline(spec) is None
        if spec.groups > 1 and spec.dtype == torch.float32 and has_onednn:
            return partial(onednn_routine, packed=reorder_for_onednn(spec, weight), bias=bias)
        return super().general_layer(spec, weight, bias)

    def precompile_general(self, spec: ConvSpec, compiler: Compiler) -> None:
        if any_size.takes(spec):
            compiler.submit(NativeRoutine(PackedKernel(any_size.kernel(spec, self.target))))

    def micro_batch(self, flow: Dataflow) -> int:
        return images_in_cache(flow, self.target)

    def layer_batches(self, flow: Dataflow) -> dict[int, int]:
        batches = dict.fromkeys(flow.convs, min(flow.batch, self.micro_batch(flow)))
        batches |= dict.fromkeys(takes_whole_batch(flow, self.target), flow.batch)
        for value in opening(flow, self.target) & batches.keys():
            batches[value] = min(batches[value], self.target.threads)
        return batches

    def lower(
        self, flow: Dataflow, routines: Mapping[int, Routine], store: WeightStore | None = None
    ) -> Executable:
        assert store is None or isinstance(store, ConstantStore)
        # Each program's own copy of the weights is dropped as it is loaded.
        stages = [
            replace(each, work=LoadedProgram(each.work, store)) if each.native else each
            for each in stages_of(flow, routines, self.target)
        ]
        return Executable(flow, stages)

    def compiler(self, *, in_background: bool = False) -> Compiler:
        return _Compiling(CompilerThread() if in_background else CompilerPool(self.target.threads))

    def schedules(self, flow: Dataflow, batch: int, generated: bool) -> list[Schedule]:
        threads, in_cache, schedules = self.target.threads, self.micro_batch(flow), [Schedule()]
        if not generated:
            return schedules
        if batch >= threads > 1:
            sizes = sorted({max(in_cache // threads, 1), in_cache})
            schedules += [Schedule(n, True) for n in sizes if n == 1 or n * threads <= 2 * batch]
        if min(batch, in_cache) > 1:  # others may be using the shared cache too
            schedules.append(Schedule(min(batch, in_cache) // 2))
        if batch > in_cache:
            schedules.append(Schedule(2 * in_cache))
        return schedules

    def timer(self, routine: Routine, inputs: Sequence[Tensor], shared: dict[Any, Any]) -> Timer:
        if not isinstance(routine, TypedRoutine):
            return super().timer(routine, inputs, shared)
        if (types := routine.types) not in shared:
            result = inputs[0].new_zeros((len(inputs[0]), *types[-1].shape))
            shared[types] = as_in_arena(types, [*inputs, result])
        buffers = shared[types]
        if isinstance(routine, NativeRoutine):  # without the cost of a call
            return Timer(lambda: routine.program.profile(buffers).seconds[0], buffers)
        return super().timer(routine.on_stored, buffers[:-1], shared)

    def torch_in_place(self, seconds: float) -> float:
        return _TORCH_LEAD * seconds + _BREAK_SECONDS

    def eviction_bytes(self, weight_bytes: int) -> int:
        """There are three classes only, so that similar networks share their timings."""
        l2, l3 = self.target.l2_bytes, self.target.l3_bytes
        if weight_bytes <= l2:
            return 0
        return 4 * l2 if weight_bytes <= l3 // 2 else min(l3 * 5 // 4, 2**27)

    def prepare_caches(self, evict_bytes: int, timer: Timer) -> None:
        if evict_bytes:
            _eviction_buffer(evict_bytes).sum()
        for maps in timer.tensors:  # the layer before has only just written these
            maps.max() if maps.dtype == torch.uint8 else maps.sum()
        self._warm_up()

    @cached_property
    def _warm_up(self) -> Callable[[], object]:
        """After a pause, Intel's cores run wide products at a fraction of their usual speed."""
        return peak_probe(_WARM_UP_REPEATS, self.target)[0]

    def release_memory(self) -> None:
        release_workspaces()
        _eviction_buffer.cache_clear()

    def is_fast_in(self, precision: str) -> bool:
        return self.target.has_bfloat16 if precision == "bfloat16" else precision in self.precisions

    def sparse_int8(self) -> tuple[int | None, float]:
        # Intel's cores pick 64 bytes on one of the two ports that multiply them.
        slow = self.target.issue_bound and self.target.lanes == 16
        return picking_span(self.target), 2.0 if slow else 1.4

    def hardware(self) -> str:
        try:
            lines = CPU_INFO.read_text().splitlines()
        except OSError:
            lines = []
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(names, platform.processor() or platform.machine())

    def fingerprint(self) -> object:
        libraries = (torch.__version__, llvmlite.__version__, torch.backends.mkldnn.enabled)
        return self.target, torch.get_num_threads(), libraries

    def setup_warning(self) -> str:
        return quota_warning()


_backend = cache(CpuBackend)


class _Compiling(Compiler):
    def __init__(self, workers: CompilerPool | CompilerThread) -> None:
        self._workers = workers

    @property
    def busy(self) -> bool:
        return self._workers.busy

    def submit(self, routine: Routine) -> None:
        if isinstance(routine, NativeRoutine):
            self._workers.submit(routine.packed.kernel.source, routine.packed.kernel.target)

    def finish(self) -> None:
        self._workers.finish()

    def __exit__(self, *_: object) -> None:
        self._workers.close()


@lru_cache(maxsize=1)
def _eviction_buffer(size: int) -> Tensor:
    return torch.ones(size // 4, dtype=torch.float32, device="cpu")


def as_in_arena(types: Sequence[ValueType], maps: Sequence[Tensor]) -> list[Tensor]:
    """`maps` as a kernel meets them in a program: stored by their types, and aligned."""
    stored = [type_.encode(x).contiguous() for type_, x in zip(types, maps, strict=True)]
    copies = aligned_copies([x.flatten().view(torch.uint8).numpy() for x in stored])
    pairs = zip(copies, stored, strict=True)
    return [torch.from_numpy(copy).view(x.dtype).view(x.shape) for copy, x in pairs]


# A kernel that does nothing but multiply-add, to show what the processor can reach.

_CHAINS = 12  # independent sums, enough to hide the instruction's latency


def peak_probe(
    repeats: int = 1_000_000, target: Target | None = None
) -> tuple[Callable[[], object], int]:
    """A call to time, and the multiply-adds that it does on the target's threads."""
    target = target or host_target()
    shape = (_CHAINS, 1, target.lanes)
    b = KernelBuilder(target, [ValueType(shape)], ValueType(shape))
    for image in b.share(b.batch):
        sums = [b.variable((b.input(0, image) + i * b.lanes).load()) for i in range(_CHAINS)]
        factor = b.input(0, image).broadcast()
        for _ in b.range(repeats):
            for total in sums:
                total.value = b.multiply_add(total.value, factor, factor)
        for i, total in enumerate(sums):
            (b.output(image) + i * b.lanes).store(total.value)
    step = NativeRoutine(b.packed())
    x = torch.full((target.threads, *shape), 0.5, dtype=torch.float32, device="cpu")
    return lambda: step(x), x.numel() * repeats
