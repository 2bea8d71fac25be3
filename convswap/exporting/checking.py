"""Runs a new export in a process of its own, and compares its results with the model's."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import trial
from convswap.frontend.capture.structure import flatten
from convswap.frontend.module.wrapper import OptimizedModel, example_of, graphs_of, plain_copy
from convswap.runtime.runner import clamping
from convswap.support.errors import ParityError
from convswap.support.tolerance import MODEL_TOLERANCE, scaled_error

_LEAST_IMAGES = 2
_RUN = """
import runpy, sys, numpy
try:
    model = (binding := runpy.run_path(sys.argv[1]))["Model"](int(sys.argv[2]))
except RuntimeError as refusal:
    print(str(refusal).partition(":")[0])
else:
    try:
        outputs = model(*numpy.load("inputs.npz").values())
    except binding["OutOfRange"] as error:  # noise may well be
        outputs = error.outputs
    numpy.savez("outputs.npz", *(outputs if isinstance(outputs, tuple) else [outputs]))
"""


def check(fast: OptimizedModel, binding: Path, threads: int) -> float | str:
    """The largest error, or why the export cannot run here. Raises `ParityError` if it is wrong."""
    calls, folder = _noise(example_of(fast)), binding.parent
    inputs = zip(*(call.tensors for call in calls), strict=True)
    np.savez(folder / "inputs.npz", *(torch.cat(parts).numpy() for parts in inputs))
    command = [sys.executable, "-P", "-c", _RUN, binding.name, str(threads)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise ParityError(f"its export failed when it was run: {last}")
    if not (folder / "outputs.npz").exists():
        return done.stdout.strip()
    with np.load(folder / "outputs.npz") as saved:
        actual = [torch.from_numpy(array) for array in saved.values()]
    expected = _outputs(fast, calls)
    error, allowed = _largest_error(actual, expected), MODEL_TOLERANCE
    if error > allowed and _has_int8(fast):
        # A last bit can flip a rounding, and flips spread until they amount to int8's own error.
        exact = _outputs(plain_copy(fast, share_parameters=True), calls)
        allowed = max(allowed, 2 * _largest_error(expected, exact))
    if not error <= allowed:
        raise ParityError(f"its export is off by {error:.1e}, and {allowed:.1e} is allowed")
    return error


def _noise(example: Example) -> list[Example]:
    """Calls at the planned batch, which may be the only one that the model takes."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: Tensor) -> Tensor:
        values = torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu")
        return torch.empty_like(like, device="cpu").copy_(values)

    return [example.map(draw) for _ in range(0, _LEAST_IMAGES, len(example.tensors[0]))]


def _outputs(model: nn.Module, calls: Sequence[Example]) -> list[Tensor]:
    """Flat, since at a batch of 1 a model may squeeze its outputs."""
    with trial(model), clamping():
        results = [flatten(call.run(model))[0] for call in calls]
    return [torch.cat([each.flatten() for each in parts]) for parts in zip(*results, strict=True)]


def _largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(scaled_error(a.flatten(), b) for a, b in zip(actual, expected, strict=True))


def _has_int8(fast: OptimizedModel) -> bool:
    plans = (plan for graph in graphs_of(fast) for sizes in graph.plans for plan in sizes)
    return any(plan.quantized for plan in plans)
