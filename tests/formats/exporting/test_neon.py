"""Every generated kernel, and whole models, as aarch64 code in an emulator."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.codegen.target import named_target
from convswap.backends.cpu.export import sources
from convswap.backends.cpu.export.bundle import Bundle, Launch, Size
from convswap.backends.cpu.export.object_file import object_file
from convswap.backends.cpu.kernels.generated import Native
from convswap.backends.cpu.program import Program
from convswap.ir.ops import operators
from convswap.ir.spec import ConvSpec
from convswap.ir.types import Port
from convswap.runtime.verification import sample_maps
from convswap.support.comparing import LAYER_TOLERANCE, scaled_error
from tests.cases.convs import ACTIVATIONS, CASES, exact, padded, random_layer
from tests.cases.exporting import emulated, run_in_c, with_arm_emulator
from tests.cases.graphs import Net, assert_same, block, conv, forced, image, randomised
from tests.cases.implementations import build_routine, implementations
from tests.cases.int8 import int8_layer
from tests.cases.int8_models import in_int8
from tests.cases.narrow import bfloat16_layer
from tests.cases.operations import ELEMENTS, kernel_of, typed_examples
from tests.cases.pruning import images

pytestmark = [with_arm_emulator, pytest.mark.filterwarnings("ignore:The export has not been")]

BATCH = 2
TARGET = replace(named_target("aarch64", 2), l1_bytes=4096, l2_bytes=32768)
GENERATED = [each for each in implementations(TARGET) if isinstance(each, Native)]
SPECS = [
    replace(spec, batch=BATCH)
    for spec in (*CASES.values(), ConvSpec(1, 32, 32, (9, 10), (3, 3), padding=padded(1)))
]


def label(implementation):
    return type(implementation).__name__


def check_kernels(folder, cases, tolerance):
    """Each case is (packed kernel, its inputs, the exact result, a label). One export runs all."""
    programs = [Program.alone(packed) for packed, *_ in cases]
    inputs = [
        type_.encode(x).contiguous().view(BATCH, -1).view(torch.float32).numpy()
        for program, (_, maps, *_) in zip(programs, cases, strict=True)
        for type_, x in zip(program.inputs, maps, strict=True)
    ]
    shapes = [(program.outputs[0].image_bytes // 4,) for program in programs]
    numbers = itertools.count()
    launches = [
        Launch(program, (*itertools.islice(numbers, len(program.inputs)), output))
        for output, program in enumerate(programs, len(inputs))
    ]
    ports = (
        [Port("", shape) for shape in each] for each in ([x.shape[1:] for x in inputs], shapes)
    )
    bundle = Bundle("model", TARGET, (Size(*map(tuple, ports)),), tuple(launches), BATCH)
    (folder / "model.o").write_bytes(object_file(bundle))
    (folder / "model.h").write_text(sources.header(bundle))
    outputs = run_in_c(emulated(folder), inputs, shapes)
    for (packed, _, expected, name), flat in zip(cases, outputs, strict=True):
        type_ = packed.kernel.output
        actual = type_.decode(
            torch.from_numpy(flat).view(type_.element).view(BATCH, *type_.stored_shape)
        )
        assert scaled_error(actual, type_.rounded_towards(expected, actual)) <= tolerance, name


def conv_case(implementation, number, spec, weight, bias, inputs):
    tilings = implementation.tilings(spec, 0.5)
    tiling = tilings[number % len(tilings)]
    packed = build_routine(implementation, spec, weight, bias, tiling).packed
    return packed, inputs, exact(spec, weight, bias, inputs), (spec, tiling)


def accepted(implementation):
    """Every activation gets its turn."""
    specs = [spec for spec in SPECS if implementation.decline(spec) is None]
    pairs = zip(specs, itertools.cycle(ACTIVATIONS))
    return [replace(spec, activation=activation) for spec, activation in pairs]


@pytest.mark.parametrize(
    "implementation", [i for i in GENERATED if i.operands == ("float",)], ids=label
)
def test_float32_convolutions(implementation, tmp_path):
    specs = enumerate(accepted(implementation))
    cases = [conv_case(implementation, i, spec, *random_layer(spec)) for i, spec in specs]
    check_kernels(tmp_path, cases, LAYER_TOLERANCE)


@pytest.mark.parametrize(
    "implementation", [i for i in GENERATED if i.operands == ("int8",)], ids=label
)
def test_int8_convolutions(implementation, tmp_path):
    variants = itertools.cycle(itertools.product((16, 0), ELEMENTS, ELEMENTS))
    cases = []
    for number, spec in enumerate(accepted(implementation)):
        run, source, result = next(itertools.islice(variants, 6, None))
        cases.append(conv_case(implementation, number, *int8_layer(spec, source, result, run)))
    check_kernels(tmp_path, cases, 2e-6)


def test_operators(tmp_path):
    cases = []
    for operation, _, inputs, output in itertools.chain(*map(typed_examples, operators())):
        maps, name = sample_maps(inputs, BATCH), (operation, inputs, output)
        cases.append((kernel_of(operation, inputs, output, TARGET), maps, operation(*maps), name))
    check_kernels(tmp_path, cases, 1e-5)


def residual_classifier():
    def forward(self, x):
        x = self.stem(x)
        return self.fc(self.pool(x + self.narrow(self.body(x))).mean((2, 3)))

    parts = {"stem": block(), "body": block(), "narrow": conv(groups=8), "pool": nn.MaxPool2d(2)}
    return randomised(Net(forward, **parts, fc=nn.Linear(8, 5)))


@torch.no_grad()
def test_a_float32_model_needs_no_dot_products(tmp_path):
    model, x = residual_classifier(), image(3)
    convswap.export(forced(model, force="ellr"), tmp_path, target="aarch64")
    (y,) = run_in_c(emulated(tmp_path, "cortex-a53"), [x.numpy()], [(5,)], threads=0)
    assert_same(torch.from_numpy(y), model(x))


@torch.no_grad()
def test_an_int8_model_needs_them(tmp_path):
    fast, x = (
        in_int8(randomised(nn.Sequential(nn.Conv2d(3, 8, 3), residual_classifier()))),
        images(3),
    )
    convswap.export(fast, tmp_path, target="aarch64")
    (y,) = run_in_c(emulated(tmp_path), [x.numpy()], [(5,)])
    assert_same(torch.from_numpy(y), fast(x), 2e-3)
    with pytest.raises(AssertionError, match="this processor lacks NEON dot products"):
        run_in_c(emulated(tmp_path, "cortex-a53"), [x.numpy()], [(5,)])


@pytest.mark.parametrize(
    "implementation", [i for i in GENERATED if i.operands == ("bfloat16",)], ids=label
)
def test_bfloat16_convolutions(implementation, tmp_path):
    specs = enumerate(accepted(implementation)[::3])
    cases = [conv_case(implementation, i, *bfloat16_layer(spec)) for i, spec in specs]
    check_kernels(tmp_path, cases, 8e-3 if implementation.name == "winograd" else LAYER_TOLERANCE)
