"""The interface of a back end: it offers candidates, lowers a plan, and times the result.

`Backend` itself does all three in plain torch operations, and so serves any device. The CPU and
CUDA back ends override what they do better. Code above this package never asks which it has.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convswap.backends.executable import Executable, torch_stage
from convswap.backends.implementation import (
    Implementation,
    Routine,
    density_class,
    density_of,
    in_dtype,
)
from convswap.ir.dataflow import Dataflow
from convswap.ir.plan import PLAIN_TORCH, Choice, Schedule, Tiling
from convswap.ir.spec import ConvSpec, NarrowCall
from convswap.support import listed
from convswap.support.errors import InputError
from convswap.support.timer import host_seconds

# From one layer's spec at any size to its routine.
GeneralLayer = Callable[[ConvSpec], Routine]


class Timer(NamedTuple):
    run: Callable[[], float]  # makes one call, and gives its seconds
    tensors: Sequence[Tensor]  # that the call reads and writes


class WeightStore:
    """Holds packed weights once for all the sizes of a region. Torch's routines have none."""

    def place(self, routines: Mapping[int, Routine]) -> dict[int, Routine]:
        """The same routines, reading their weights from this store."""
        return dict(routines)

    def adopt(self, routines: Iterable[Routine]) -> None:
        """Share the weights that another store has placed."""


class Compiler(contextlib.AbstractContextManager["Compiler"]):
    """Compiles routines ahead of their first call, which would otherwise do it."""

    @property
    def busy(self) -> bool:
        return False

    def submit(self, routine: Routine) -> None:
        pass

    def finish(self) -> None:
        """Return once nothing is compiling, so that timings are undisturbed."""

    def __exit__(self, *_: object) -> None:
        pass


class Backend:
    packages: tuple[str, ...] = ("convswap.backends.torch",)  # that list IMPLEMENTATIONS
    precisions: tuple[str, ...] = ()  # the narrow ones that it runs
    weight_store: type[WeightStore] = WeightStore
    # Whether a call returns before its work is done, so that the host cannot time parts of it.
    asynchronous = True
    # Whether it has a kernel for every operator, so that a model may become one region, and export.
    runs_whole_models = False
    # Whether narrow layers have generated kernels. Otherwise torch runs them on converted maps.
    generates_narrow_layers = False
    # Whether `general_layer` beats building each new size's own routines at once.
    has_general_layers = False

    # Whether calibration should trade some accuracy for torch's own bfloat16 operations.
    torch_gains_from_bfloat16 = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    # Candidates

    @cached_property
    def implementations(self) -> list[Implementation]:
        kinds = (kind for package in self.packages for kind in listed(package, "IMPLEMENTATIONS"))
        return sorted(map(self._make, kinds), key=lambda each: (each.rank, each.name, each.method))

    def _make(self, kind: type[Implementation]) -> Implementation:
        return kind()

    def find(self, choice: Choice) -> Implementation | None:
        wanted = (choice.implementation, choice.method)
        return next((i for i in self.implementations if (i.name, i.method) == wanted), None)

    def is_generated(self, choice: Choice) -> bool:
        return (implementation := self.find(choice)) is not None and implementation.generated

    def accepting(
        self, name: str, spec: ConvSpec, options: Tiling | None = None
    ) -> tuple[list[Implementation], str]:
        """The methods of `name` worth timing on `spec`, and the reason if there is none."""
        named = [each for each in self.implementations if each.name == name]
        suited = [each for each in named if spec.operands in each.operands]
        able = [each for each in suited if set(options or ()) <= set(each.options)]
        reasons = {each: each.decline(spec) for each in able}
        if willing := [each for each, reason in reasons.items() if reason is None]:
            return [each for each in willing if not each.last_resort] or willing, ""
        if not named:
            return [], f"has no kernel for the device {self.device.type}"
        if not suited:
            return [], f"has no {spec.precision} kernel"
        if not able:
            return [], f"does not take the options {sorted(options or ())}"
        return [], "; ".join(dict.fromkeys(str(reason) for reason in reasons.values()))

    def build(self, choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> Routine:
        """Check the constants against `spec`, then build."""
        if (implementation := self.find(choice)) is None:
            raise InputError(f"there is no {choice.implementation} method {choice.method!r}")
        if tuple(weight.shape) != spec.weight_shape:
            raise InputError(
                f"weight has shape {tuple(weight.shape)}, expected {spec.weight_shape}"
            )
        if bias is not None and tuple(bias.shape) != (spec.out_channels,):
            raise InputError(f"bias has shape {tuple(bias.shape)}, expected ({spec.out_channels},)")
        if reason := implementation.refusal(spec):
            raise InputError(f"{implementation.name} cannot run this convolution: {reason}")
        tiling = {**choice.tiling, **choice.lossy}
        return implementation.build(spec, *in_dtype(spec, weight, bias), tiling)

    def build_nearest(
        self, choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None
    ) -> tuple[Choice, Routine]:
        """For a choice made at another size or on another machine: the closest that runs here."""

        def likeness(tiling: Tiling) -> list[bool]:  # earlier keys matter more, and decide first
            return [choice.tiling.get(key) == value for key, value in tiling.items()]

        methods, _ = self.accepting(choice.implementation, spec, choice.lossy)
        if (same := self.find(choice)) is not None and same.refusal(spec) is None:
            methods = [same, *methods]
        for method in methods:
            options = {key: value for key, value in choice.tiling.items() if key in method.options}
            offered = method.tilings(spec, density_class(density_of(weight)))
            nearest = max(offered, key=likeness, default={})
            adapted = Choice(method.name, method.method, {**nearest, **options}, choice.lossy)
            with contextlib.suppress(InputError):
                return adapted, self.build(adapted, spec, weight, bias)
        return PLAIN_TORCH, self.build(PLAIN_TORCH, spec, weight, bias)

    def operator_kernels(self, flow: Dataflow, value: int) -> dict[str, Callable[[], Routine]]:
        """For an operation that is no convolution, builders of its candidates, best guess first.

        The operation's own reference in torch is always one more.
        """
        return {}

    def general_layer(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> GeneralLayer:
        """A layer that takes any size at once, with no packing or compiling for it."""
        return lambda sized: self.build(PLAIN_TORCH, sized, weight, bias)

    def precompile_general(self, spec: ConvSpec, compiler: Compiler) -> None:
        """Compile what `general_layer` needs now, so that no call at a new size has to."""

    # Lowering

    def micro_batch(self, flow: Dataflow) -> int:
        """How many images should go through the region together."""
        return flow.batch

    def layer_batches(self, flow: Dataflow) -> dict[int, int]:
        """How many images each convolution meets at a time."""
        return dict.fromkeys(flow.convs, flow.batch)

    def layer_specs(self, flow: Dataflow) -> dict[int, ConvSpec]:
        """Each convolution as it is tuned and built."""
        batches, specs = self.layer_batches(flow), {}
        for value, conv in flow.convs.items():
            inputs = tuple(flow.input_types(value))
            channels, height, width = inputs[0].shape
            spec = conv.spec(
                (batches[value], channels, height, width), flow.dtype, self.device.type
            )
            if (layer := flow.quantized.get(value)) and layer.planar:
                spec = replace(spec, dtype=layer.element)
            elif layer:
                spec = replace(spec, narrow=NarrowCall(layer, inputs, flow.types[value]))
            specs[value] = spec
        return specs

    def lower(
        self, flow: Dataflow, routines: Mapping[int, Routine], store: WeightStore | None = None
    ) -> Executable:
        """`routines` has every convolution. Other operations without one run their reference."""
        return Executable(flow, [torch_stage(flow, value, routines) for value in flow.operations])

    def compiler(self, *, in_background: bool = False) -> Compiler:
        """One that uses every processor, or one that leaves them to the caller."""
        return Compiler()

    # Timing

    def schedules(self, flow: Dataflow, batch: int, generated: bool) -> list[Schedule]:
        """Those worth timing, for a plan that has `generated` layers or has none."""
        return [Schedule()]

    def seconds(self, call: Callable[[], object]) -> float:
        """How long the device takes for `call`."""
        if not (self.asynchronous and torch.accelerator.is_available()):
            return host_seconds(call)

        def to_the_end() -> None:
            call()
            torch.accelerator.synchronize()

        torch.accelerator.synchronize()
        return host_seconds(to_the_end)

    def timer(self, routine: Routine, inputs: Sequence[Tensor], shared: dict[Any, Any]) -> Timer:
        """Times `routine` as it runs among its neighbours. Rivals keep buffers in `shared`."""
        return Timer(lambda: self.seconds(lambda: routine(*inputs)), inputs)

    def torch_in_place(self, seconds: float) -> float:
        """What an operation that takes `seconds` alone in torch costs among this back end's own."""
        return seconds

    def eviction_bytes(self, weight_bytes: int) -> int:
        """Roughly what passes through the caches between two runs of one layer of a network."""
        return 0

    def prepare_caches(self, evict_bytes: int, timer: Timer) -> None:
        """Leave the caches as a layer finds them in a network."""

    def release_memory(self) -> None:
        """Give back what no call is using."""

    # The machine

    def activated(self) -> contextlib.AbstractContextManager[object]:
        """Makes this device the current one, where that matters."""
        return contextlib.nullcontext()

    def uses_tf32(self, dtype: torch.dtype) -> bool | None:
        """Whether convolutions round their operands to TF32. None where there is no such mode."""
        return None

    def is_fast_in(self, precision: str) -> bool:
        """Whether the hardware multiplies in that precision faster than in float32."""
        return precision in self.precisions

    def sparse_int8(self) -> tuple[int | None, float]:
        """The channels among which a sparse step picks its four, and its time over a dense one."""
        return None, math.inf

    def hardware(self) -> str:
        """Its name, for reports."""
        return self.device.type

    def fingerprint(self) -> object:
        """All that a timing depends on, for cache keys."""
        return self.hardware(), torch.get_num_threads(), torch.__version__

    def setup_warning(self) -> str:
        """What in the process's set-up distorts timings, if anything does."""
        return ""
