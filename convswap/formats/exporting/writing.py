"""`export`."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from convswap.backends.cpu.export import sources
from convswap.backends.cpu.export.bundle import Bundle, fingerprint_symbol
from convswap.backends.cpu.export.object_file import is_native, link, object_file
from convswap.backends.cpu.export.processor import chosen_target, requirements
from convswap.backends.cpu.export.sources import check_name
from convswap.compiler.compiling import plain_torch
from convswap.formats.exporting.programs import bundle_of
from convswap.formats.exporting.wiring import REMEDY, wire
from convswap.formats.saving.reading import as_path
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import has_hooks, trial
from convswap.frontend.capture.structure import flatten
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.forward import Graph
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    check_weights,
    example_of,
    graphs_of,
    plain_copy,
)
from convswap.runtime.runner import clamping
from convswap.support.errors import ConvswapError, InputError, ParityError
from convswap.support.files import atomic_path
from convswap.support.tolerance import MODEL_TOLERANCE, scaled_error


@dataclass(frozen=True)
class Written:
    files: list[Path]
    requirements: list[str]
    replaced: list[str]  # layers that run another implementation than was planned
    error: float | None  # against the model, if that was checked
    warning: str  # why it was not


def export(
    fast: nn.Module, folder: str | os.PathLike[str], name: str = "model", target: str | None = None
) -> list[Path]:
    """Write what `optimize` or `load` returned as code that needs no torch and no Python.

    `folder` gets NAME.h, NAME.o and NAME.py, and libNAME.so where a linker is found. Their paths
    are returned. `target` is "avx2", "avx512", "avx512-vnni" or "aarch64", or None for this
    processor. The result is first checked against `fast`, with a warning where that cannot be done.
    """
    written = write(fast, as_path(folder), name, target)
    if written.warning:
        warnings.warn(written.warning, stacklevel=2)
    return written.files


def write(fast: nn.Module, folder: Path, name: str, target_name: str | None) -> Written:
    if not isinstance(fast, OptimizedModel):
        raise InputError(
            f"export takes what convswap.optimize returns, got a {type(fast).__name__}"
        )
    check_name(name)
    target = chosen_target(target_name)
    files = [f"{name}.h", f"{name}.o", f"{name}.py", f"lib{name}.so"]
    _check_folder(folder, files, name)
    try:
        with plain_torch(), torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
            graph = _whole_graph(fast)
            wiring = wire(graph.trace, graph.module, example_of(fast))
            if not graph.plans and fast.report.timing is None:
                raise InputError(f"optimize kept the original, since {fast.report.kept_original}")
            bundle, replaced = bundle_of(name, wiring, graph.plans, target)
            staged = [Path(temporary, file) for file in files]
            error, warning = _stage(fast, bundle, *staged)
            written = _publish(staged, folder)
    except ConvswapError as refusal:
        raise type(refusal)(f"cannot export the model: {refusal}") from None
    except OSError as failure:
        place = failure.filename or tempfile.gettempdir()
        raise InputError(f"cannot write {place}: {failure.strerror}") from failure
    return Written(written, requirements(bundle.target), replaced, error, warning)


def _check_folder(folder: Path, files: list[str], name: str) -> None:
    """The default name is also that of many people's own model.py."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise InputError(f"cannot export to {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot export to {folder}: permission denied")
    for path in (folder / file for file in files):
        if path.exists() and not _is_an_export(path, name):
            raise InputError(f"{path} is not from an export: choose another folder or name")


def _is_an_export(path: Path, name: str) -> bool:
    mark = sources.MARK if path.suffix in (".h", ".py") else fingerprint_symbol(name)
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                return data.find(mark.encode()) >= 0
    return False


def _whole_graph(fast: OptimizedModel) -> Graph:
    for name, weight in fast.named_parameters():
        if not weight.is_cpu or weight.dtype != torch.float32:
            raise InputError(
                f"{name} is {weight.dtype} on {weight.device}. Optimise it in float32 on the CPU"
            )
    graph = next((each for each in graphs_of(fast) if not each.trace.path), None)
    if graph is None:
        zeros = example_of(fast).map(lambda tensor: torch.zeros_like(tensor, device="cpu"))
        refusals = capture(plain_copy(fast, share_parameters=True), zeros).refusals
        name, reason = next(iter(refusals.items()), ("", "it cannot be traced"))
        raise InputError(f"{name or 'its forward'} stays Python, since {reason}. {REMEDY}")
    check_weights(fast)
    review = graph.review()
    if review.watch.training:
        raise InputError("it is in training mode. Call eval() first")
    if review.watch.hooked or has_hooks(graph.module) or has_hooks(fast):
        raise InputError("it has hooks, which are Python. Remove them first")
    if review.outdated:
        raise InputError("its modules have changed since it was optimised. Optimise it again")
    if graph.trace.outside.changed():
        raise InputError(
            "a global that it reads has changed since it was optimised. Optimise it again"
        )
    if review.uncalibrated:
        raise InputError("its weights have changed since it was quantised. Optimise it again")
    return graph


def _stage(
    fast: OptimizedModel, bundle: Bundle, header: Path, code: Path, binding: Path, library: Path
) -> tuple[float | None, str]:
    """Write the files and try them. Returns the error, or a warning that says why there is none."""
    header.write_text(sources.header(bundle), encoding="ascii")
    binding.write_text(sources.binding(bundle), encoding="ascii")
    code.write_bytes(object_file(bundle))
    unchecked = "The export has not been checked against the model"
    if cause := link(code, library, bundle.target):
        return None, f"{unchecked}, and has no {library.name}: {cause}."
    if not is_native(bundle.target):
        return None, f"{unchecked}: it is for another family of processors."
    if os.statvfs(library).f_flag & os.ST_NOEXEC:
        return None, f"{unchecked}: code cannot run from {tempfile.gettempdir()}. Set TMPDIR."
    found = check(fast, binding, bundle.target.threads)
    return (None, f"{unchecked}: {found}.") if isinstance(found, str) else (found, "")


def _publish(staged: list[Path], folder: Path) -> list[Path]:
    """No file takes its place before all are written."""
    folder.mkdir(parents=True, exist_ok=True)
    made = [path for path in staged if path.exists()]
    with contextlib.ExitStack() as pending:
        for path in made:
            shutil.copy(path, pending.enter_context(atomic_path(folder / path.name)))
    for path in set(staged) - set(made):
        (folder / path.name).unlink(missing_ok=True)  # an earlier export's library
    return [folder / path.name for path in made]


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
