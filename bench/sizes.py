"""Image sizes that were not planned: the slowest call at each, then many sizes in rotation.

    python bench/sizes.py resnet50 --sizes 30

In rotation, eager and convswap take turns. The size in a loop has eager timed first, so that no
build in the background slows it.
"""

import argparse
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import convswap
from convswap.benchmarks.comparison import enliven
from convswap.frontend.module.wrapper import implementations
from convswap.models import load_model
from convswap.runtime.building import GENERAL


def seconds(model: Callable[[Tensor], object], x: Tensor) -> float:
    start = time.perf_counter()
    model(x)
    return time.perf_counter() - start


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def has_own_kernels(fast: torch.nn.Module, x: Tensor) -> bool:
    return GENERAL not in {name for _, name in implementations(fast, x)}


def summary(ratios: list[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f}"


@torch.no_grad()
def measure(model: torch.nn.Module, fast: torch.nn.Module, count: int, rounds: int) -> None:
    sides = [(height, width) for height in range(128, 289, 16) for width in range(128, 289, 16)]
    sides.remove((224, 224))
    *images, last = (torch.randn(1, 3, *each) for each in random.Random(0).sample(sides, count + 1))
    last_eager = statistics.median(seconds(model, last) for _ in range(5))
    before = peak_megabytes()

    def turn(x: Tensor) -> tuple[float, float]:
        model(x)  # eager prepares each size too, which is not counted against it
        return seconds(model, x), seconds(fast, x)

    turns = [[turn(x) for x in images] for _ in range(rounds)]
    by_size = list(zip(*turns, strict=True))
    slowest_calls = [
        max(ours for _, ours in pairs) / statistics.median(eager for eager, _ in pairs)
        for pairs in by_size
    ]
    speedups = [statistics.median(eager / ours for eager, ours in pairs) for pairs in by_size]
    print("slowest call, over eager's time:", summary(slowest_calls))
    print("speedup in rotation:", summary(speedups))
    print(f"peak memory: {before:.0f} MB, then {peak_megabytes():.0f} MB")

    start, slowest = time.perf_counter(), 0.0
    while not has_own_kernels(fast, last) and time.perf_counter() < start + 20:
        slowest = max(slowest, seconds(fast, last))
    waited = time.perf_counter() - start
    speedup = last_eager / statistics.median(seconds(fast, last) for _ in range(9))
    print(
        f"one size in a loop: {speedup:.2f}x after {waited:.1f} s, "
        f"its slowest call {slowest / last_eager:.2f} of eager's time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--sizes", type=int, default=30, choices=range(1, 101), metavar="N")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model, x = (
        load_model(arguments.model, random_weights=True).module.eval(),
        torch.randn(1, 3, 224, 224),
    )
    enliven(model, x)
    measure(model, convswap.optimize(model, x), arguments.sizes, arguments.rounds)


if __name__ == "__main__":
    main()
