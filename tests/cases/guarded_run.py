"""Runs every generated kernel with each of its buffers against an inaccessible page.

A stray access kills the process, so `test_generated_code.py` runs this as a script.
"""

import ctypes
import itertools
import mmap

import numpy as np
import pytest
import torch

from convswap.backends.cpu.codegen.kernel import CHUNK_WORD, CLIPPING_WORD, TABLE_WORDS
from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.kernels import any_size
from convswap.backends.cpu.kernels.generated import Generated, distinct
from convswap.backends.cpu.kernels.narrow import IMPLEMENTATIONS as INT8
from convswap.ir.ops import operators
from convswap.runtime.verification import sample_maps
from convswap.support.comparing import scaled_error
from tests.cases.compiling import optimise_only
from tests.cases.convs import CASES, exact, random_layer, small_target
from tests.cases.implementations import implementations
from tests.cases.int8 import int8_layer
from tests.cases.narrow import bfloat16_layer
from tests.cases.operations import ELEMENTS, kernel_of, typed_examples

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
    """Each chunk of each thread in turn, with the output and scratch full of NaN."""
    kernel, batch = step.kernel, len(inputs[0])
    stored = [type_.encode(x).contiguous() for type_, x in zip(kernel.inputs, inputs, strict=True)]
    arrays = [x.flatten(1).view(torch.uint8).numpy() for x in stored]
    arrays.append(np.full((batch, kernel.output.image_bytes), 255, np.uint8))
    tensors = [guarded(array, at_end) for array in arrays]
    constants = [guarded(array, at_end) for array in step.constants]
    counters = guarded(np.zeros(batch, np.int64), at_end)
    tensor_table = np.zeros(TABLE_WORDS, np.int64)
    tensor_table[: 2 * len(tensors)] = [n for t in tensors for n in (t.ctypes.data, t[0].size)]
    tensor_table[CLIPPING_WORD] = counters.ctypes.data
    constant_table = np.array([each.ctypes.data for each in constants], np.int64)
    code = kernel.compile()
    for thread, chunk in itertools.product(range(threads), (1, 0)):
        tensor_table[CHUNK_WORD:] = chunk, 2
        scratch = guarded(np.full(kernel.scratch_bytes, 255, np.uint8), at_end)
        tables = (tensor_table.ctypes.data, constant_table.ctypes.data)
        KERNEL(code.address)(*tables, batch, thread, threads, scratch.ctypes.data)
    output = torch.from_numpy(tensors[-1].copy()).view(kernel.output.element)
    return kernel.output.decode(output.view(batch, *kernel.output.stored_shape))


def steps(target):
    for implementation in (each for each in implementations(target) if isinstance(each, Generated)):
        for spec in CASES.values():
            if implementation.refusal(spec) is None:
                weight, bias, inputs = random_layer(spec)
                for tiling in distinct(
                    [t for d in (0.5, 0.1) for t in implementation.tilings(spec, d)]
                ):
                    step = implementation.build(spec, weight, bias, tiling)
                    yield (spec, tiling), step, inputs, exact(spec, weight, bias, inputs)
    elements = itertools.cycle(ELEMENTS + ELEMENTS[-1:])
    for implementation, case in itertools.product(INT8, CASES.values()):
        kernel = implementation(target)
        if kernel.decline(case) is None:
            source, result = next(elements), ELEMENTS[case.batch % 3]
            if kernel.operands == ("int8",):
                spec, weight, bias, inputs = int8_layer(case, source, result)
            else:
                source = torch.bfloat16 if source == torch.uint8 else source
                spec, weight, bias, inputs = bfloat16_layer(case, source, result)
            step = kernel.build(spec, weight, bias, kernel.tilings(spec, 1.0)[0])
            yield spec, step, inputs, exact(spec, weight, bias, inputs)
    for spec in filter(any_size.takes, CASES.values()):
        weight, bias, inputs = random_layer(spec)
        step = any_size.pack(spec, weight, bias, target)
        yield ("any size", spec), step, inputs, exact(spec, weight, bias, inputs)
    for operator in operators():
        for operation, batch, types, output in typed_examples(operator):
            inputs = sample_maps(types, batch)
            yield operation, kernel_of(operation, types, output, target), inputs, operation(*inputs)


if __name__ == "__main__":
    torch.manual_seed(0)
    # The conformance tests have compiled most of the kernels for these two, in the same way.
    optimise_only(pytest.MonkeyPatch(), lambda target: target == host_target())
    for target in (host_target(), small_target(lanes=8, registers=16)):
        for case, step, inputs, exactly in steps(target):
            print(case, flush=True)
            tolerance = 8e-3 if getattr(case, "operands", "") == "bfloat16" else 1e-4
            for at_end in (False, True):
                actual = run_guarded(step, inputs, at_end)
                expected = step.kernel.output.rounded_towards(exactly, actual)
                assert scaled_error(actual, expected) < tolerance
