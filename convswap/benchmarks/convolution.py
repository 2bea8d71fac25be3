"""One convolution across implementations, each with an NCHW tensor in and out."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.benchmarks.cells import (
    Row,
    allowed_error,
    dtype_name,
    labelled,
    percent_of,
    reason_into,
    require_close,
    timing_fields,
)
from convswap.benchmarks.memory import peak_bytes, require_memory
from convswap.benchmarks.weights import zero_smallest
from convswap.ir.plan import Choice, Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels import registry
from convswap.kernels.base import MEMORY_BOUND, Step
from convswap.kernels.torch.fft import time_phases
from convswap.runtime.steps import NativeStep, step_for
from convswap.support.errors import InputError, ParityError
from convswap.support.progress import Progress
from convswap.support.timer import time_interleaved
from convswap.support.tolerance import LAYER_TOLERANCE, scaled_error
from convswap.tuning.trials import try_implementations

BASELINES = {"F.conv2d": torch.contiguous_format, "F.conv2d channels_last": torch.channels_last}
# Input and output as float32, as the reference, as a candidate's copies and as the error's terms.
LIVE_COPIES = 6
# On a CPU, tilings are compared on as many images as take this much arithmetic.
_TUNING_MULTIPLY_ADDS = 2**30
_ROUNDS = 5
_OVERRUN = 10  # times the budget, beyond which fewer rounds are run


@dataclass(frozen=True)
class Problem:
    """A convolution's seeded tensors, and what it must give."""

    spec: ConvSpec
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    expected: Tensor
    tolerance: float

    @classmethod
    def random(cls, spec: ConvSpec, sparsity: float, has_bias: bool) -> Problem:
        shapes = (spec.in_shape, spec.weight_shape, spec.out_shape)
        require_memory(LIVE_COPIES * 4 * sum(map(math.prod, shapes)), spec.device)
        generator = torch.Generator().manual_seed(0)
        x, weight, bias = (
            torch.randn(shape, generator=generator).to(spec.device, spec.dtype)
            for shape in (spec.in_shape, spec.weight_shape, (spec.out_channels,))
        )
        weight /= math.sqrt(weight[0].numel())
        zero_smallest(weight, sparsity)
        constants = (weight, bias if has_bias else None)
        expected = _float64_reference(spec, x, *constants)
        eager_error = scaled_error(spec.reference(x, *constants), expected)
        return cls(spec, x, *constants, expected, allowed_error(LAYER_TOLERANCE, x, eager_error))

    def baseline(self, layout: torch.memory_format) -> Step:
        spec, weight = self.spec, self.weight.contiguous(memory_format=layout)
        settings = (spec.stride, spec.padding[::2], spec.dilation, spec.groups)
        return lambda x: F.conv2d(
            x.contiguous(memory_format=layout), weight, self.bias, *settings
        ).contiguous()


def tune(
    spec: ConvSpec, weight: Tensor, bias: Tensor | None, name: str, options: Tiling, budget: float
) -> Choice:
    """The fastest correct tiling of an implementation. Raises the reason if it has none."""
    (best,) = try_implementations(
        _few_images(spec), weight, bias, [name], options={name: options}, budget=budget
    )
    if best.choice is None or best.seconds is None:
        raise (ParityError if best.failed_parity else InputError)(best.reason)
    return best.choice


def _few_images(spec: ConvSpec) -> ConvSpec:
    if spec.device != "cpu":
        return spec
    enough = max(_TUNING_MULTIPLY_ADDS // replace(spec, batch=1).multiply_adds, 1)
    return replace(spec, batch=min(spec.batch, enough))


def _float64_reference(spec: ConvSpec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In bands of output rows, since float64 convolution unfolds its whole input."""
    weight, bias = weight.double(), None if bias is None else bias.double()
    unfolded_row = spec.in_channels * math.prod(spec.kernel) * spec.out_size[1] * 8
    band = max(MEMORY_BOUND // unfolded_row, 1)
    expected = x.new_empty(spec.out_shape, dtype=torch.float32)
    for image, result in zip(x, expected, strict=True):
        padded = spec.pad(image[None].double())[0]
        for index, rows in enumerate(result.split(band, 1)):
            top = index * band * spec.stride[0]
            window = padded[:, top : top + (rows.shape[1] - 1) * spec.stride[0] + spec.span[0]]
            rows.copy_(F.conv2d(window, weight, bias, spec.stride, 0, spec.dilation, spec.groups))
    return expected


@torch.no_grad()
def measure_convolution(
    spec: ConvSpec,
    sparsity: float,
    has_bias: bool,
    entries: Sequence[tuple[str, Tiling]],
    budget: float,
    progress: Progress,
) -> list[Row]:
    """A row for each baseline and for each entry: an implementation's name, and its options."""
    case = _describe(spec) | {"sparsity": sparsity, "bias": has_bias}
    with reason_into(case):
        problem = Problem.random(spec, sparsity, has_bias)
    entries = [*((name, {}) for name in BASELINES), *entries]
    rows = [case | {"implementation": labelled(name, options)} for name, options in entries]
    if "reason" in case:
        return rows

    calls: dict[int, Callable[[], Tensor]] = {}
    round_seconds = 0.0
    for index, (name, options) in enumerate(entries):
        progress("Tuning", index, len(rows))
        with reason_into(rows[index]):
            calls[index], once = _checked_call(
                problem, name, options, budget / len(rows), rows[index]
            )
            round_seconds += once
    progress("Tuning", len(rows), len(rows))

    seconds = time_interleaved(
        calls,
        budget=budget,
        min_rounds=_rounds_within(budget, round_seconds),
        device=spec.device,
        warm=spec.device == "cpu",
        progress=percent_of(progress, "Timing"),
    )
    baselines = [spread for index, spread in seconds.items() if index < len(BASELINES)]
    baseline = min(baselines, key=lambda spread: spread.median, default=None)
    for index, spread in seconds.items():
        rows[index] |= timing_fields(spread, baseline, spec.batch)
        rows[index]["gflops"] = 2 * spec.multiply_adds / spread.median / 1e9
    return rows


def _rounds_within(budget: float, round_seconds: float) -> int:
    """Calls of under a second in all get every round, whatever the budget."""
    if round_seconds < 1:
        return _ROUNDS
    return min(max(int(_OVERRUN * budget / round_seconds), 1), _ROUNDS)


def _checked_call(
    problem: Problem, name: str, options: Tiling, budget: float, row: Row
) -> tuple[Callable[[], Tensor], float]:
    """The call, and the seconds that it took once."""
    lossy = False
    if name in BASELINES:
        build = partial(problem.baseline, BASELINES[name])
    else:
        constants = (problem.spec, problem.weight, problem.bias)
        choice = tune(*constants, name, options, budget)
        build, lossy = partial(step_for, choice, *constants), bool(choice.lossy)
        row |= {"method": choice.method, "tiling": dict(choice.tiling)}
    # A step of its own, so that the packed weights and the buffers that it keeps are counted.
    row["peak_bytes"] = peak_bytes(lambda: build()(problem.x), problem.spec.device)
    step = build()
    if isinstance(step, NativeStep):  # which takes these from the system
        row["peak_bytes"] += sum(constant.nbytes for constant in step.constants)
        row["peak_bytes"] += torch.get_num_threads() * step.kernel.scratch_bytes
    call = partial(step, problem.x)
    start = time.perf_counter()
    result, once = call(), time.perf_counter() - start
    row |= {"max_error": scaled_error(result, problem.expected), "tolerance": problem.tolerance}
    if not lossy:
        require_close(row["max_error"], problem.tolerance)
        row["passed"] = True
    if name == "fft":
        row["phase_seconds"] = _fft_phases(problem, choice)
    return call, once


def _fft_phases(problem: Problem, choice: Choice) -> dict[str, float]:
    """Of the form in torch operations: the generated kernel interleaves its phases.

    A large batch's are those of its first images, scaled up.
    """
    in_torch = registry.find("fft", "ops")
    assert in_torch is not None
    if in_torch.decline(problem.spec):
        return {}
    tiling = choice.tiling if choice.method == "ops" else in_torch.tilings(problem.spec, 1.0)[0]
    few, options = _few_images(problem.spec), {**tiling, **choice.lossy}
    phases = time_phases(few, problem.weight, problem.bias, options, problem.x[: few.batch])
    scale = problem.spec.batch / few.batch
    return {phase: spread.median * scale for phase, spread in phases.items()}


def _describe(spec: ConvSpec) -> Row:
    return {
        "batch": spec.batch,
        "in_channels": spec.in_channels,
        "out_channels": spec.out_channels,
        "height": spec.in_size[0],
        "width": spec.in_size[1],
        "kernel": spec.kernel[0],
        "stride": spec.stride[0],
        "padding": spec.padding[0],
        "dilation": spec.dilation[0],
        "groups": spec.groups,
        "dtype": dtype_name(spec.dtype),
    }
