"""Every operator's examples, in every layout that it takes."""

from dataclasses import replace

import torch

from convswap.backends.cpu.backend import cpu_backend
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.loading import NativeRoutine
from convswap.ir.ops.elementwise import Convert
from convswap.ir.precision import Quantization
from convswap.ir.types import ValueType
from convswap.runtime.verification import operation_error, sample_maps

ELEMENTS = (torch.float32, torch.bfloat16, torch.uint8)


def native(operation, *inputs):
    types = [ValueType(tuple(x.shape[1:])) for x in inputs]
    output = ValueType(operation.out_shape(*(tuple(x.shape) for x in inputs))[1:])
    return NativeRoutine(kernel_of(operation, types, output, host_target()))(*inputs)


def kernel_of(operation, inputs, output, target):
    (own,) = (each for each in cpu_backend().generators if isinstance(operation, each.operator))
    return own.generate(operation, KernelBuilder(target, inputs, output))


def rounding(channels):
    gain = torch.linspace(20, 90, channels).bfloat16().float()
    return Quantization(gain, torch.linspace(0, 200, channels).round())


def by_pixel(shape, element):
    quantization = rounding(shape[0]) if element == torch.uint8 else None
    return ValueType.by_pixel(shape, element, quantization)


def typed_examples(operator):
    """(operation, batch, input types, output type), for operators that have a kernel."""
    for operation, shapes in operator.examples():
        batch, *result = operation.out_shape(*shapes)
        images, result = [shape[1:] for shape in shapes], tuple(result)
        if operation.part_starts(images) is not None or operation.view_start(images[0]) is not None:
            continue
        planar = [ValueType(shape) for shape in images]
        yield operation, batch, planar, ValueType(result)
        for element in ELEMENTS:
            inputs, output = (
                [by_pixel(shape, element) for shape in images],
                by_pixel(result, element),
            )
            if operation.takes_channels_last(images) or operator is Convert:
                yield operation, batch, inputs, output
            if operator is Convert:
                yield operation, batch, planar, output
                yield operation, batch, inputs, ValueType(result)
        if operator is Convert and result[0] <= 4:
            yield operation, batch, planar, ValueType(result, torch.uint8, 4, rounding(result[0]))


def check_kernels(operator, lanes, registers):
    target = replace(host_target(), lanes=lanes, registers=registers)
    for operation, batch, inputs, output in typed_examples(operator):
        routine = NativeRoutine(kernel_of(operation, inputs, output, target))
        error = operation_error(operation, routine, sample_maps(inputs, batch))
        assert error < 1e-5, (operation, inputs, output)
