"""`export`."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from convswap.exporting.checking import check
from convswap.exporting.programs import bundle_of
from convswap.exporting.wiring import REMEDY, wire
from convswap.frontend.capture.state import has_hooks
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.forward import Graph
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    check_weights,
    example_of,
    graphs_of,
    plain_copy,
)
from convswap.pipeline.swap import plain_torch
from convswap.saving.reading import as_path
from convswap.standalone import sources
from convswap.standalone.bundle import Bundle, fingerprint_symbol
from convswap.standalone.linking import is_native, link
from convswap.standalone.names import check_name
from convswap.standalone.object_file import object_file
from convswap.standalone.processor import chosen_target, requirements
from convswap.support.errors import ConvswapError, InputError
from convswap.support.files import atomic_path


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
