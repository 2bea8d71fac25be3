"""`export`."""

import contextlib
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.export import sources
from convswap.backends.cpu.export.bundle import fingerprint_symbol
from convswap.backends.cpu.export.machine import chosen_target, requirements
from convswap.backends.cpu.export.object_file import is_native, link, object_file
from convswap.backends.cpu.export.sources import check_name
from convswap.compiler.compiling import plain_torch
from convswap.compiler.parity import with_choices_exposed
from convswap.formats.exporting.programs import REMEDY, bundle_of
from convswap.formats.saving.reading import as_path
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import has_hooks, trial
from convswap.frontend.capture.structure import flatten
from convswap.frontend.capture.trace import image_sizes
from convswap.frontend.fusion.fuser import Fusion
from convswap.frontend.module.forward import Graph
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    check_weights,
    graph_for,
    graphs_of,
    plain_copy,
    planned_examples,
)
from convswap.frontend.sizes import trace_sizes
from convswap.frontend.ultralytics import optimized_in
from convswap.frontend.wiring import output_labels, wire
from convswap.runtime.runner import clamping
from convswap.support.comparing import MODEL_TOLERANCE, scaled_error
from convswap.support.errors import ConvswapError, InputError, ParityError
from convswap.support.files import atomic_path


@dataclass(frozen=True)
class Written:
    files: list[Path]
    requirements: list[str]
    replaced: list[str]  # layers that run another implementation than was planned
    error: float | None  # against the model, if that was checked
    warning: str  # why it was not


def export(
    fast: nn.Module,
    folder: str | os.PathLike[str],
    name: str = "model",
    target: str | None = None,
    *,
    outputs: Sequence[int | str] | None = None,
) -> list[Path]:
    """Write what `optimize` or `load` returned as code that needs no torch and no Python.

    `folder` gets NAME.h, NAME.o and NAME.py, and libNAME.so where a linker is found. Their paths
    are returned. `target` is "avx2", "avx512", "avx512-vnni" or "aarch64", or None for this
    processor. `outputs` keeps only some of the model's, by place or by name. The result serves
    every planned size, and is first checked against `fast`, with a warning where that cannot be
    done.
    """
    written = write(optimized_in(fast), as_path(folder), name, target, outputs)
    if written.warning:
        warnings.warn(written.warning, stacklevel=2)
    return written.files


def write(
    fast: nn.Module,
    folder: Path,
    name: str,
    target_name: str | None,
    outputs: Sequence[int | str] | None = None,
) -> Written:
    if not isinstance(fast, OptimizedModel):
        raise InputError(
            f"export takes what convswap.optimize returns, got a {type(fast).__name__}"
        )
    check_name(name)
    target = chosen_target(target_name)
    _check_folder(folder, _file_names(name), name)
    try:
        with plain_torch(), torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
            examples = {image_sizes(e.tensors): e for e in planned_examples(fast)}
            staged = _stage(fast, [*examples.values()], outputs, Path(temporary), name, target)
            return replace(staged, files=_publish(staged.files, folder))
    except ConvswapError as refusal:
        raise type(refusal)(f"cannot export the model: {refusal}") from None
    except OSError as failure:
        place = failure.filename or tempfile.gettempdir()
        raise InputError(f"cannot write {place}: {failure.strerror}") from failure


def _file_names(name: str) -> list[str]:
    return [f"{name}.h", f"{name}.o", f"{name}.py", f"lib{name}.so"]


def _places(graph: Graph, outputs: Sequence[int | str] | None) -> list[int]:
    """A name is a key or an attribute of the result, or a whole label such as `output[1][0]`."""
    labels = output_labels(graph.trace)
    if outputs is None:
        return [*range(len(labels))]
    places = []
    for each in [outputs] if isinstance(outputs, int | str) else outputs:
        names = (each, f"output[{each!r}]", f"output.{each}") if isinstance(each, str) else ()
        places += [n for n, label in enumerate(labels) if label in names or n == each] or [-1]
    if not places or min(places) < 0 or len(set(places)) < len(places):
        listed = ", ".join(f"{place} is {label}" for place, label in enumerate(labels))
        raise InputError(
            f"outputs must name some of its own, each once ({listed}); got {outputs!r}"
        )
    return places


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


def _whole_graph(fast: OptimizedModel, example: Example) -> Graph:
    for name, weight in fast.named_parameters():
        if not weight.is_cpu or weight.dtype != torch.float32:
            raise InputError(
                f"{name} is {weight.dtype} on {weight.device}. Optimise it in float32 on the CPU"
            )
    if (graph := graph_for(fast, example)) is None:
        raise _blocked(fast, example, "it was saved by an earlier release. Optimise it again")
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


def _blocked(fast: OptimizedModel, example: Example, otherwise: str) -> InputError:
    """With every obstacle."""
    zeros = example.map(lambda tensor: torch.zeros_like(tensor, device="cpu"))
    blockers = trace_sizes(plain_copy(fast, share_parameters=True), [zeros], zeros).export_blockers
    return InputError(f"{'; '.join(blockers)}. {REMEDY}" if blockers else otherwise)


def _stage(
    fast: OptimizedModel,
    examples: Sequence[Example],
    outputs: Sequence[int | str] | None,
    folder: Path,
    name: str,
    target: Target,
) -> Written:
    """Write the files into a temporary folder, and try them."""
    sizes, calls = [], []
    for example in examples:
        places = _places(graph := _whole_graph(fast, example), outputs)
        calls.append((example, places))
        try:
            sizes.append((wire(Fusion(graph.trace, graph.module), example, places), graph.plans))
        except InputError as refusal:
            raise _blocked(fast, example, f"{refusal}. {REMEDY}") from None
        if not graph.plans and fast.report.timing is None:
            raise InputError(f"optimize kept the original, since {fast.report.kept_original}")
    if len({tuple(p.dtype for p in wiring.outputs.values()) for wiring, _ in sizes}) > 1:
        raise InputError("it returns other things at one planned size than at another")
    bundle, replaced = bundle_of(name, sizes, target)
    header, code, binding, library = files = [folder / file for file in _file_names(name)]
    header.write_text(sources.header(bundle), encoding="ascii")
    binding.write_text(sources.binding(bundle), encoding="ascii")
    code.write_bytes(object_file(bundle))
    written = Written(files, requirements(bundle.target), replaced, None, "")
    unchecked = "The export has not been checked against the model"
    if cause := link(code, library, bundle.target):
        return replace(written, warning=f"{unchecked}, and has no {library.name}: {cause}.")
    if not is_native(bundle.target):
        return replace(written, warning=f"{unchecked}: it is for another family of processors.")
    if os.statvfs(library).f_flag & os.ST_NOEXEC:
        cause = f"code cannot run from {tempfile.gettempdir()}. Set TMPDIR"
        return replace(written, warning=f"{unchecked}: {cause}.")
    errors = []
    for example, places in calls:
        try:
            found = check(fast, example, places, binding, bundle.target.threads)
        except ParityError:
            # Rounding can flip a choice. An export of what it is made from must then agree.
            if (exposed := with_choices_exposed(fast, example)) is None:
                raise
            inner = Path(tempfile.mkdtemp(dir=folder))
            found = _stage(exposed, [example], [0], inner, name, target).error or 0.0
        if isinstance(found, str):
            return replace(written, warning=f"{unchecked}: {found}.")
        errors.append(found)
    return replace(written, error=max(errors))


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


def check(
    fast: OptimizedModel, example: Example, places: Sequence[int], binding: Path, threads: int
) -> float | str:
    """The largest error, or why the export cannot run here. Raises `ParityError` if it is wrong."""
    calls, folder = _noise(example), binding.parent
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
    expected = _outputs(fast, calls, places)
    error, allowed = _largest_error(actual, expected), MODEL_TOLERANCE
    if error > allowed and _has_int8(fast):
        # A last bit can flip a rounding, and flips spread until they amount to int8's own error.
        exact = _outputs(plain_copy(fast, share_parameters=True), calls, places)
        allowed = max(allowed, 2 * _largest_error(expected, exact))
    if not error <= allowed:
        raise ParityError(f"its export is off by {error:.1e}, and {allowed:.1e} is allowed")
    return error


def _noise(example: Example) -> list[Example]:
    """Calls at the planned batch, which may be the only one that the model takes."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: Tensor) -> Tensor:
        values = torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu")
        if not like.is_floating_point():  # pixels, or else a mask
            values = (
                values.mul(40).add(128).clamp(0, 255) if like.dtype == torch.uint8 else values > -1
            )
        return torch.empty_like(like, device="cpu").copy_(values)

    return [example.map(draw) for _ in range(0, _LEAST_IMAGES, len(example.tensors[0]))]


def _outputs(model: nn.Module, calls: Sequence[Example], places: Sequence[int]) -> list[Tensor]:
    """Flat, since at a batch of 1 a model may squeeze its outputs."""
    with trial(model), clamping():
        results = [flatten(call.run(model))[0] for call in calls]
    return [torch.cat([result[place].flatten() for result in results]) for place in places]


def _largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(
        scaled_error(a.flatten().float(), b.float()) for a, b in zip(actual, expected, strict=True)
    )


def _has_int8(fast: OptimizedModel) -> bool:
    plans = (plan for graph in graphs_of(fast) for sizes in graph.plans for plan in sizes)
    return any(plan.quantized for plan in plans)
