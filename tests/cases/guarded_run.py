"""Runs every generated kernel with each of its buffers against an inaccessible page.

A stray access kills the process, so `test_generated_code.py` runs this as a script.
"""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import torch

from convswap.codegen.target import generating_for, host_target
from convswap.ir.region import Combine, GlobalMean, Linear, Pointwise, Pool
from convswap.kernels.cpu.generated import Generated, distinct
from convswap.kernels.registry import implementations
from convswap.lowering.lower import operation_step
from convswap.support.tolerance import scaled_error
from tests.cases.convs import CASES, exact, random_layer
from tests.cases.regions import Weights

GUARD = 64 * mmap.PAGESIZE
KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
libc = ctypes.CDLL(None)


def guarded(array, at_end):
    """A copy of `array` that starts just after, or ends just before, a guard."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD), np.uint8)
    for start in (0, GUARD + room):
        assert libc.mprotect(ctypes.c_void_p(block.ctypes.data + start), GUARD, 0) == 0
    start = GUARD + (room - array.nbytes) * at_end
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_guarded(step, inputs, at_end, threads=3):
    """Each thread's share in turn, into a NaN-filled output and from NaN-filled scratch."""
    batch = len(inputs[0])
    output = np.full((batch, *step.kernel.output_shape), np.nan, np.float32)
    tensors = [guarded(array, at_end) for array in [*(x.numpy() for x in inputs), output]]
    constants = [guarded(array, at_end) for array in step.constants]
    tensor_table = np.array([(each.ctypes.data, each[0].size) for each in tensors], np.int64)
    constant_table = np.array([each.ctypes.data for each in constants], np.int64)
    code = step.kernel.compile()
    for thread in range(threads):
        scratch = guarded(np.full(step.kernel.scratch_bytes // 4, np.nan, np.float32), at_end)
        tables = (tensor_table.ctypes.data, constant_table.ctypes.data)
        KERNEL(code.address)(*tables, batch, thread, threads, scratch.ctypes.data)
    return torch.from_numpy(tensors[-1].copy())


def steps():
    for implementation in (each for each in implementations() if isinstance(each, Generated)):
        for spec in CASES.values():
            if spec.padding_mode == "zeros" and implementation.decline(spec) is None:
                weight, bias, inputs = random_layer(spec)
                for tiling in distinct(
                    [t for d in (0.5, 0.1) for t in implementation.tilings(spec, d)]
                ):
                    step = implementation.build(spec, weight, bias, tiling)
                    yield (spec, tiling), step, inputs, exact(spec, weight, bias, inputs)
    x, gate = torch.randn(2, 19, 9, 11), torch.randn(2, 19, 1, 1)
    for operation, inputs in [
        (Pool((0,), "max", (3, 3), (2, 2), (1, 1), ceil_mode=True), [x]),
        (Pool((0,), "avg", (2, 3), (2, 1), (1, 1), count_include_pad=False), [x]),
        (GlobalMean((0,)), [x]),
        (Linear((0,), (7, 1881), Weights((7, 1881), 0)), [x.repeat(3, 1, 1, 1)]),
        (Combine((0, 1), "mul"), [gate, x]),
        (Combine((0, 1), "add"), [x, x]),
        (Pointwise((0,), affine=lambda: tuple(gate.flatten(1))), [x]),
    ]:
        step = operation_step(operation, [tuple(each.shape[1:]) for each in inputs])
        yield operation, step, inputs, operation(*inputs)


if __name__ == "__main__":
    torch.manual_seed(0)
    for target in (host_target(), replace(host_target(), lanes=8, registers=16)):
        with generating_for(target):
            for case, step, inputs, expected in steps():
                print(case, flush=True)
                for at_end in (False, True):
                    assert scaled_error(run_guarded(step, inputs, at_end), expected) < 1e-4
