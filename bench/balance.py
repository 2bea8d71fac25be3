"""How evenly each layer of a saved model's plan would split among more threads.

    python bench/balance.py resnet50.convswap 16 32

Each layer keeps its method, and takes the best of its tilings for that many threads. Every thread's
share is then timed by itself on one core, so this shows the split, and not memory or scaling.
"""

import argparse
import ctypes
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

import convswap
from convswap.backends.cpu.backend import as_in_arena, cpu_backend
from convswap.backends.cpu.codegen.kernel import CHUNK_WORD, TABLE_WORDS, PackedKernel
from convswap.backends.cpu.codegen.memory import aligned_copies, allocate
from convswap.backends.cpu.codegen.target import host_target
from convswap.frontend.module.wrapper import region_nodes
from convswap.ir.dataflow import Dataflow

KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
REPEATS = 5


def share_seconds(packed: PackedKernel, threads: int) -> list[float]:
    kernel, table = packed.kernel, np.zeros(TABLE_WORDS, np.int64)
    maps = as_in_arena(kernel.tensors, [torch.rand(1, *each.shape) for each in kernel.tensors])
    table[: 2 * len(maps)] = [word for x in maps for word in (x.data_ptr(), x.nbytes)]
    table[CHUNK_WORD + 1] = 1
    constants, scratch = aligned_copies(packed.constants), allocate(kernel.scratch_bytes + 1)
    addresses = np.array([each.ctypes.data for each in constants], np.int64)
    run = KERNEL((code := kernel.compile()).address)

    def once(thread: int) -> float:
        start = time.perf_counter()
        run(table.ctypes.data, addresses.ctypes.data, 1, thread, threads, scratch.ctypes.data)
        return time.perf_counter() - start

    rounds = [[once(thread) for thread in range(threads)] for _ in range(REPEATS)]
    del code
    return np.min(rounds, 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("threads", type=int, nargs="+")
    options = parser.parse_args()
    runner = next(iter(region_nodes(convswap.load(options.path)).values())).runner
    region, plan = runner.region, runner.plans[0]
    flow = Dataflow.of(region, region.shapes(plan.input_shapes), plan.quantized)
    for threads in options.threads:
        backend, shares, known = cpu_backend(replace(host_target(), threads=threads)), {}, {}
        for value, spec in backend.layer_specs(flow).items():
            choice, conv = plan.choices[value], region.convs[value]
            key = (spec.in_shape, spec.weight_shape, spec.stride, choice.method)
            if key not in known and backend.is_generated(choice):
                tilings = backend.find(choice).tilings(spec, 1.0)
                built = (
                    backend.build(replace(choice, tiling=t), spec, *conv.weights()) for t in tilings
                )
                known[key] = min((share_seconds(each.packed, threads) for each in built), key=max)
            shares |= {conv.name: known[key]} if key in known else {}
        even = {name: statistics.mean(each) / max(each) for name, each in shares.items()}
        whole = sum(map(statistics.mean, shares.values())) / sum(map(max, shares.values()))
        worst = ", ".join(f"{name} {even[name]:.0%}" for name in sorted(even, key=even.get)[:4])
        print(f"{threads} threads are busy {whole:.0%} of the time; least in {worst}")


if __name__ == "__main__":
    main()
