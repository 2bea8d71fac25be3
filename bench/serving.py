"""What deploying costs: optimising, loading, memory, scaling, workers side by side, and exports.

    python bench/serving.py resnet50 --weights pruned.safetensors
    python bench/serving.py --saved resnet50.convswap

Each measurement that depends on a process's state runs in a new process. Memory is read from
/proc, so this needs Linux. Exports need `cc`, and are set beside OpenVINO, from the `bench` extra.
"""

import multiprocessing
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

import convswap
from convswap.backends.cpu.loading import release_workspaces
from convswap.benchmarks.engines import import_peer
from convswap.benchmarks.engines.exported import OnnxExport, OpenVino
from convswap.cli import options
from convswap.frontend.module.wrapper import example_of, plain_copy
from convswap.models import load_model
from convswap.support.timer import time_interleaved

SPAWN = multiprocessing.get_context("spawn")
STARTS = 3
# Each prints a line at its first result, and stays until its input ends.
WITH_NUMPY = """
import numpy, model
run = model.Model({threads})
run(numpy.ones({shape}, "float32"))
print("ready", flush=True), input()
"""
WITH_TORCH = """
import sys, time, torch
torch.set_grad_enabled(False)
start = time.perf_counter()
import convswap
fast = convswap.load(sys.argv[1])
fast(torch.zeros(fast.report.input_shapes[0]))
print(time.perf_counter() - start)
"""
WITH_OPENVINO = """
import sys
sys.modules["openvino_telemetry"] = None  # as import_peer does
import numpy, openvino
settings = dict(INFERENCE_PRECISION_HINT="f32", INFERENCE_NUM_THREADS={threads})
run = openvino.Core().compile_model("model.xml", "CPU", dict(settings, CACHE_DIR={cache!r}))
run(numpy.ones({shape}, "float32"))
print("ready", flush=True), input()
"""


def main(
    name: Annotated[str, typer.Argument(metavar="MODEL")] = "resnet50",
    weights: options.Weights = None,
    saved: Annotated[
        Path | None, typer.Option(help="Measure only the export of this saved model.")
    ] = None,
    load: Annotated[Path | None, typer.Option(help="Measure only loading this one.")] = None,
) -> None:
    if load is not None:
        print(loading(load))
        return
    if saved is not None:
        print(exported(saved))
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        files = [folder / "first.safetensors", folder / "second.safetensors"]
        for label, cache, file in (("cold", 0, 0), ("cold", 1, 1), ("warm", 1, 1)):
            result = apart(optimise, name, weights, folder / f"cache{cache}", files[file])
            print(f"Optimising from a {label} cache: {result}", flush=True)
        print(f"Saved file: {files[0].stat().st_size / 1e6:.1f} MB")
        print(apart(first_result, files[0], folder / "empty"), flush=True)
        os.environ["CONVSWAP_CACHE_DIR"] = str(folder / "cache0")
        print(apart(compare_plans, files), flush=True)
        print(apart(scaling, files[0]), flush=True)
        print(side_by_side(files[0]), flush=True)
        print(apart(exported, files[0]))


def apart(function: Callable[..., str], *arguments: object) -> str:
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(function, *arguments).result()


def optimise(name: str, weights: Path | None, cache: Path, file: Path) -> str:
    os.environ["CONVSWAP_CACHE_DIR"] = str(cache)
    model, x = load_model(name, weights).module.eval(), image()
    start = time.perf_counter()
    fast = convswap.optimize(model, x)
    seconds, peak = time.perf_counter() - start, megabytes("VmHWM")
    own = [(looped(model, x, 5), looped(fast, x, 10)) for _ in range(5)]
    speedup = statistics.median(eager / ours for eager, ours in own)
    convswap.save(fast, file)
    return (
        f"{seconds:.1f} s, {peak:.0f} MB at most; reported speedup "
        f"{fast.report.to_dict()['speedup']:.2f}x, a plain loop's {speedup:.2f}x"
    )


def first_result(file: Path, cache: Path) -> str:
    os.environ["CONVSWAP_CACHE_DIR"] = str(cache)
    torch.set_num_threads(1)
    load = convswap.load
    before, start = megabytes("VmRSS"), time.perf_counter()
    fast = load(file)
    fast(image())
    seconds, after = time.perf_counter() - start, megabytes("VmRSS")
    return (
        f"Load to first result, on one thread with an empty cache: {seconds:.1f} s. "
        f"Resident: {after:.0f} MB, of which {before:.0f} MB before loading."
    )


def loading(file: Path) -> str:
    """From after `import torch` to the first answer, each time in a new process."""
    with tempfile.TemporaryDirectory() as cache:
        command, settings = [sys.executable, "-c", WITH_TORCH, file], {"CONVSWAP_CACHE_DIR": cache}
        first, *later = (
            float(subprocess.check_output(command, env=os.environ | settings))
            for _ in range(1 + STARTS)
        )
    return f"Load and first answer: {first:.2f} s at first, then {statistics.median(later):.2f} s"


def compare_plans(files: list[Path]) -> str:
    calls = {file: partial(convswap.load(file), image()) for file in files}
    first, second = time_interleaved(calls, budget=4, lead_in=1).values()
    return f"One cold plan over the other: {first.speedup_over(second).median:.3f}x"


def scaling(file: Path) -> str:
    fast = convswap.load(file)
    inputs = {size: image(*size) for size in ((8, 224), (128, 224), (1, 224), (1, 704))}
    memory = {}
    for size, x in inputs.items():
        fast(x)
        memory[size] = working_megabytes(partial(fast, x))
    seconds = time_interleaved({size: partial(fast, x) for size, x in inputs.items()}, budget=8)
    lines = []
    for (batch, side), spread in seconds.items():
        images = batch * (side / 224) ** 2
        lines.append(
            f"Batch {batch} at {side} px, for each 224x224 pixels: "
            f"{spread.median * 1e3 / images:.1f} ms, {memory[batch, side] / images:.2f} MB"
        )
    return "\n".join(lines)


def working_megabytes(call: Callable[[], object]) -> float:
    """The most that a call adds to resident memory, starting with no idle workspace."""
    release_workspaces()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = megabytes("VmRSS")
    call()
    return megabytes("VmHWM") - before


def side_by_side(file: Path) -> str:
    lines = []
    for workers, threads in ((2, 1), (1, 2)):
        with SPAWN.Manager() as manager, ProcessPoolExecutor(workers, SPAWN) as pool:
            together = manager.Barrier(workers)
            jobs = [pool.submit(serve, file, threads, together) for _ in range(workers)]
            rate = sum(job.result() for job in jobs)
        lines.append(f"{workers} worker(s) of {threads} thread(s): {rate:.0f} images/s")
    return "\n".join(lines)


def serve(file: Path, threads: int, together) -> float:
    torch.set_num_threads(threads)
    fast, x = convswap.load(file), image()
    fast(x)
    together.wait()
    return 1 / looped(fast, x, 100 * threads)


def exported(file: Path) -> str:
    """For a model of one input and one output. OpenVINO runs its weights in float32."""
    fast, threads = convswap.load(file), torch.get_num_threads()
    x = torch.randn(example_of(fast).image.shape)
    onnx, openvino = OnnxExport(plain_copy(fast)), import_peer("openvino")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        convswap.export(fast, folder)
        source = Path(__file__).with_name("serve.c").resolve()
        subprocess.run(["cc", "-I.", source, "model.o", "-lpthread", "-lm"], cwd=folder, check=True)
        converted = openvino.Core().read_model(onnx.path(x))
        converted.reshape([1, *x.shape[1:]])
        openvino.save_model(converted, folder / "model.xml", compress_to_fp16=False)

        def python(script: str, **fields: str) -> list[str]:
            shape = (1, *x.shape[1:])
            return [sys.executable, "-c", script.format(threads=threads, shape=shape, **fields)]

        commands = {
            "The export, from C": ["./a.out", str(threads)],
            "The export, from NumPy": python(WITH_NUMPY),
            "OpenVINO, from Python": python(WITH_OPENVINO, cache=""),
            "OpenVINO, with its model cache": python(WITH_OPENVINO, cache="cache"),
        }
        lines = [f"model.o: {(folder / 'model.o').stat().st_size / 1e6:.1f} MB"]
        for label, command in commands.items():
            starts = [start_up(command, folder) for _ in range(STARTS)]
            seconds, resident = map(statistics.median, zip(*starts, strict=True))
            lines.append(f"{label}: first result in {seconds:.3f} s, {resident:.0f} MB resident")
        run = runpy.run_path(str(folder / "model.py"))["Model"](threads)
    calls = {"export": partial(run, x.numpy()), "in process": partial(fast, x)}
    calls |= {f"OpenVINO, {how}": call for how, call in OpenVino(onnx).variants(x).items()}

    def settle(label: str) -> None:
        time.sleep(0.02)  # so that another engine's threads stop spinning
        calls[label]()

    spreads = time_interleaved(calls, budget=10, before=settle, repeats=dict.fromkeys(calls, 3))
    for label, spread in spreads.items():
        ratio = spreads["export"].speedup_over(spread)
        against = f"; the export is {ratio.median:.3f}x ({ratio.low:.3f} to {ratio.high:.3f})"
        lines.append(f"{label}: {spread.median * 1e3:.2f} ms{against * (label != 'export')}")
    return "\n".join(lines)


def start_up(command: list[str], folder: Path) -> tuple[float, float]:
    """Seconds from a process's start to its first result, and the megabytes resident then."""
    start = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        if child.stdout.readline() != b"ready\n":
            raise RuntimeError(f"{command[0]} gave no result")
        measured = time.perf_counter() - start, megabytes("VmRSS", child.pid)
        child.communicate(b"\n")
    return measured


@torch.no_grad()
def looped(model: Callable[..., object], x: torch.Tensor, calls: int) -> float:
    model(x)
    start = time.perf_counter()
    for _ in range(calls):
        model(x)
    return (time.perf_counter() - start) / calls


def image(batch: int = 1, side: int = 224) -> torch.Tensor:
    return torch.randn(batch, 3, side, side)


def megabytes(field: str, process: int | str = "self") -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


if __name__ == "__main__":
    typer.run(main)
