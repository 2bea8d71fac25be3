"""What the planner decides and the runtime follows. Plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from convswap.ir.precision import NarrowLayer
from convswap.ir.spec import ConvSpec, Shape

# One point of a tuning space, plus any options from rules. It is saved as JSON.
Tiling = Mapping[str, int | float | str | bool]


@dataclass(frozen=True)
class Choice:
    """How one convolution runs. A hint: the runtime replaces a tiling that does not fit."""

    implementation: str
    method: str
    tiling: Tiling = field(default_factory=dict)
    # Options that make the result inexact, kept apart so that parity can run without them.
    lossy: Tiling = field(default_factory=dict)

    @property
    def channels_last(self) -> bool:
        return self.tiling.get("layout") == "channels_last"


TORCH = "torch"
PLAIN_TORCH = Choice(TORCH, "eager", {"layout": "nchw"})


@dataclass(frozen=True)
class Candidate:
    """One implementation's best result on a layer, or the reason why it has no time."""

    implementation: str
    choice: Choice | None = None
    seconds: float | None = None
    error: float | None = None
    reason: str = ""
    failed_parity: bool = False


@dataclass(frozen=True)
class LayerDecision:
    """One convolution call's row in the report. Times are for the whole batch."""

    name: str
    spec: ConvSpec
    sparsity: float
    choice: Choice
    seconds: float | None
    reason: str
    candidates: tuple[Candidate, ...]
    weight_name: str = ""
    origin: str = "conv2d"  # the function that the model calls


@dataclass(frozen=True)
class Schedule:
    """How a batch goes through a region."""

    # The images that go through a segment of generated code together; 0 leaves it to the back end.
    micro_batch: int = 0
    # Whether each thread takes whole micro-batches for itself, when there are enough of them.
    per_thread: bool = False
    # Whether calls with exactly the planned shapes are replayed as a CUDA graph.
    cuda_graph: bool = False


@dataclass(frozen=True)
class RegionPlan:
    """The choices for one region at one input size."""

    input_shapes: tuple[Shape, ...]
    choices: dict[int, Choice]  # by the value that the convolution produces
    schedule: Schedule = Schedule()
    # For other operations, a kernel's name or TORCH. Those left out take the back end's first.
    kernels: Mapping[int, str] = field(default_factory=dict)
    quantized: Mapping[int, NarrowLayer] = field(default_factory=dict)

    @property
    def lossy(self) -> bool:
        return bool(self.quantized) or any(choice.lossy for choice in self.choices.values())

    def exact(self) -> RegionPlan:
        """This plan with every lossy option turned off. torch runs what were narrow layers."""
        floats = [value for value in self.choices if value not in self.quantized]
        choices = {value: replace(self.choices[value], lossy={}) for value in floats}
        return replace(self, choices=choices, quantized={})
