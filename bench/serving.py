"""What deploying costs: optimising, loading, memory, scaling, and workers side by side.

    python bench/serving.py resnet50 --weights pruned.safetensors

Each measurement that depends on a process's state runs in a new process. Memory is read from
/proc, so this needs Linux.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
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
from convswap.cli import options
from convswap.models import load_model
from convswap.runtime import program
from convswap.support.timer import time_interleaved

SPAWN = multiprocessing.get_context("spawn")


def main(
    name: Annotated[str, typer.Argument(metavar="MODEL")] = "resnet50",
    weights: options.Weights = None,
) -> None:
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
        print(side_by_side(files[0]))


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
    program.release_workspaces()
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


@torch.no_grad()
def looped(model: Callable[..., object], x: torch.Tensor, calls: int) -> float:
    model(x)
    start = time.perf_counter()
    for _ in range(calls):
        model(x)
    return (time.perf_counter() - start) / calls


def image(batch: int = 1, side: int = 224) -> torch.Tensor:
    return torch.randn(batch, 3, side, side)


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


if __name__ == "__main__":
    typer.run(main)
