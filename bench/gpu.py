"""Runs the tests that need a GPU, then the GPU benchmarks, offline and within eight minutes.

    python bench/gpu.py --out gpu-results

Each job leaves its log, and each benchmark its JSON, in the output folder. The exit status is 1 if
a job fails or runs out of time. A missed target is printed, and is not a failure.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Target:
    words: str
    least: float
    ratio: Callable[[dict[str, Any]], float]


@dataclass(frozen=True)
class Benchmark:
    name: str
    seconds: int  # its share of the time; what it leaves goes to those after it
    command: str
    target: Target | None = None
    environment: dict[str, str] = field(default_factory=dict)


def over_cudnn(implementation: str) -> Callable[[dict[str, Any]], float]:
    def ratio(results: dict[str, Any]) -> float:
        seconds = {row["implementation"]: row.get("seconds") for row in results["rows"]}
        own = seconds.pop(implementation)
        return min(filter(None, seconds.values())) / own if own else 0.0

    return ratio


# Compiling dominates the tests, so they are split among processes.
TEST_SECONDS = 150
TEST_SHARES = (
    "test_triton_kernels and ellr and conformance",
    "test_triton_kernels and shift and conformance",
    "test_triton_kernels and not conformance",
    "not test_triton_kernels",
)
RESNET = "optimize resnet50 --random-weights --prune 0.5 --calibration none --batch-size"
LAYER = "bench conv --batch-size 32"
BENCHMARKS = (
    Benchmark(
        "resnet50-batch-1",
        115,
        f"{RESNET} 1",
        Target("over eager", 2, lambda report: report["speedup"]),
    ),
    Benchmark(
        "resnet50-batch-32",
        75,
        f"{RESNET} 32",
        Target(
            "over folded channels_last cuDNN",
            1,
            lambda report: report["timing"]["speedup_over_folded"]["median"],
        ),
    ),
    Benchmark(
        "ellr-1x1",
        25,
        f"{LAYER} --in-channels 512 --out-channels 128 --input-size 28 --kernel-size 1 "
        "--sparsity 0.9 --implementations torch,ellr",
        Target("over cuDNN without TF32", 1, over_cudnn("ellr")),
        {"NVIDIA_TF32_OVERRIDE": "0"},
    ),
    Benchmark(
        "fft-31x31",
        35,
        f"{LAYER} --input-size 56 --kernel-size 31 --implementations torch,fft",
        Target("over cuDNN", 1, over_cudnn("fft")),
    ),
    Benchmark("bottleneck", 35, "bench conv --preset bottleneck"),
    Benchmark("stem", 35, "bench conv --preset stem"),
)


def run_together(
    jobs: dict[str, list[str]], out: Path, deadline: float, environment: dict[str, str]
) -> bool:
    """Whether all these Python commands succeed by `deadline`."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "COLUMNS": "160"} | environment
    running = {}
    for name, arguments in jobs.items():
        with (out / f"{name}.log").open("w") as log:
            running[name] = subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log
            )
    for name, process in running.items():
        try:
            outcome = "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else "done"
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            outcome = "OUT OF TIME"
        print(f"{name}: {outcome}", flush=True)
    return all(process.returncode == 0 for process in running.values())


def run_benchmark(benchmark: Benchmark, device: str, out: Path, deadline: float) -> bool:
    results = out / f"{benchmark.name}.json"
    command = ["-m", "convswap", *benchmark.command.split(), "--device", device]
    job = {benchmark.name: [*command, "--json", str(results)]}
    succeeded = run_together(job, out, deadline, benchmark.environment)
    if succeeded and (target := benchmark.target):
        ratio = target.ratio(json.loads(results.read_text()))
        verdict = "met" if ratio >= target.least else "MISSED"
        print(f"  {ratio:.2f}x {target.words}; the target of {target.least:g}x is {verdict}")
    return succeeded


def main() -> int:
    deadline = time.monotonic() + TEST_SECONDS
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    out = parser.parse_args().out.resolve()
    # In a child, so that this process holds no GPU memory.
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe]).returncode:
        sys.exit("This needs a CUDA device, and torch finds none.")
    out.mkdir(parents=True, exist_ok=True)

    pytest = ["-m", "pytest", "-v", "-m", "cuda", "-k"]
    tests = {f"tests-{n}": [*pytest, share] for n, share in enumerate(TEST_SHARES, 1)}
    succeeded = run_together(tests, out, deadline, {})
    for benchmark in BENCHMARKS:
        deadline += benchmark.seconds
        succeeded &= run_benchmark(benchmark, "cuda", out, deadline)
    print(f"Logs and results are in {out}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
