"""The three C functions, from C and C++ programs."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.codegen.target import host_target
from tests.cases.containers import QUOTAS, imitate_container
from tests.cases.exporting import (
    HERE,
    binding,
    compiled,
    needs,
    on_linux,
    on_x86,
    run_in_c,
    succeeded,
)
from tests.cases.graphs import assert_same, block, forced, image, randomised

pytestmark = [on_linux, needs("cc")]
CLASSES = 5


@pytest.fixture(scope="module")
def model():
    head = (nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES))
    return randomised(nn.Sequential(block(), block(), *head))


@pytest.fixture(scope="module")
def fast(model):
    return forced(model)


@pytest.fixture(scope="module")
def folder(fast, tmp_path_factory):
    """valgrind has no AVX-512."""
    target = "avx2" if host_target().has("avx2") else None
    return convswap.export(fast, tmp_path_factory.mktemp("export"), target=target)[0].parent


@pytest.fixture(scope="module")
def handles(folder):
    wrapped = set(re.findall(r"__wrap_(\w+)\(", (HERE / "handles.c").read_text()))
    return compiled(folder, "handles.c", *(f"-Wl,--wrap={name}" for name in wrapped))


@torch.no_grad()
def test_any_batch_on_any_threads(model, folder):
    program = compiled(folder, "run.c")
    for batch, threads in ((1, 0), (1, 3), (2, 1), (5, 2), (67, 3), (200, 2)):
        x = image(batch)
        (y,) = run_in_c([program], [x.numpy()], [(CLASSES,)], threads)
        assert_same(torch.from_numpy(y), model(x))


def test_what_is_wrong_comes_back_as_a_message(handles):
    assert succeeded([handles, "refusals"]).decode().splitlines() == [
        "the place for the handle is NULL",
        *["threads must be from 0 to 1024"] * 2,
        "the handle is NULL",
        *["the batch must be at least 1"] * 2,
        "inputs is NULL",
        "outputs is NULL",
        "inputs[0] is NULL",
        "outputs[0] is NULL",
        "an output overlaps an input or another output",
        "another call is using the handle",
        "out of memory",
        "a thread could not be started",
    ]


@pytest.mark.parametrize("case", ["leaks 1000", "side_by_side", "sleep", "fork"])
def test_a_handles_life(handles, case):
    assert succeeded([handles, *case.split()]) == b""


@needs("valgrind")
@pytest.mark.parametrize("case", ["leaks 4", "refusals"])
def test_valgrind_finds_nothing(handles, case):
    options = ["--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"]
    succeeded(["valgrind", *options, "--fair-sched=yes", handles, *case.split()])


@pytest.mark.parametrize(("membership", "root", "system", "files", "quota"), QUOTAS)
def test_no_more_threads_than_the_quota(handles, tmp_path, membership, root, system, files, quota):
    imitate_container(tmp_path, membership, root, system, files)
    assert int(succeeded([handles, "threads", tmp_path])) == (quota or 6)


def test_without_control_groups_every_allowed_processor_is_used(handles, tmp_path):
    assert int(succeeded([handles, "threads", tmp_path])) == 6


@on_x86
@needs("qemu-x86_64")
@pytest.mark.filterwarnings("ignore:The export has not been checked")
@pytest.mark.parametrize(
    ("target", "cpu", "lacking"),
    [
        ("avx2", "core2duo", "AVX2"),
        ("avx2", "Haswell,-fma", "FMA"),
        ("avx2", "Haswell,-xsave", "AVX2"),
        ("avx512", "Haswell", "AVX-512F"),
    ],
)
def test_another_processor_gets_a_message(fast, tmp_path, target, cpu, lacking):
    convswap.export(fast, tmp_path, target=target)
    command = ["qemu-x86_64", "-cpu", cpu, compiled(tmp_path, "run.c")]
    with pytest.raises(AssertionError, match=rf"(?s)\(1, .*this processor lacks {lacking}:"):
        run_in_c(command, [image().numpy()], [(CLASSES,)])


@needs("g++", "nm")
def test_two_models_in_one_cpp_program(fast, tmp_path):
    other = forced(randomised(block()))
    convswap.export(fast, tmp_path, "first")
    convswap.export(other, tmp_path, "second")
    (tmp_path / "both.cpp").write_text("""
        #include <cstdio>
        #include <vector>
        #include "first.h"
        #include "second.h"
        #include "first.h"
        constexpr int shape[SECOND_OUTPUT_0_RANK] = SECOND_OUTPUT_0_SHAPE;
        static_assert(shape[0] == 8 && shape[2] == 10 && FIRST_INPUT_COUNT == 1, "");
        int main() {
            std::vector<float> x(SECOND_INPUT_0_SIZE, 1), y(SECOND_OUTPUT_0_SIZE);
            std::vector<float> z(FIRST_OUTPUT_0_SIZE);
            float *buffers[] = {x.data(), y.data(), z.data()};
            first *a;
            second *b;
            if (first_create(&a, 2) || second_create(&b, 2)) return 1;
            if (second_run(b, 1, buffers, buffers + 1)) return 1;
            if (first_run(a, 1, buffers + 1, buffers + 2)) return 1;
            return !std::fwrite(z.data(), sizeof(float), z.size(), stdout);
        }
    """)
    program = compiled(
        tmp_path, tmp_path / "both.cpp", "-pedantic", "-pie", "-fPIE", compiler="g++"
    )
    actual = torch.frombuffer(bytearray(succeeded([program])), dtype=torch.float32)
    assert_same(actual, fast(other(torch.ones(1, 8, 10, 10)))[0])
    symbols = succeeded(["nm", "--extern-only", tmp_path / "first.o"]).decode().splitlines()
    assert all(" U " in line or " first_" in line for line in symbols)
    assert not [line for line in symbols if "alloc" in line]


def test_the_binding_needs_numpy_alone(folder):
    script = (
        "import sys, numpy, model\n"
        "y = model.Model()(numpy.ones((2, 8, 10, 10)))\n"
        "print(y.shape, {'torch', 'convswap'} & {*sys.modules})"
    )
    assert succeeded([sys.executable, "-B", "-c", script], cwd=folder).strip() == b"(2, 5) set()"


@torch.no_grad()
def test_the_binding_takes_any_floats_from_any_thread(model, folder):
    x = image(3)
    forms = [x.numpy(), x.double().numpy(), np.asfortranarray(x.numpy()), x, x.tolist()]
    with binding(folder)["Model"](2) as run, ThreadPoolExecutor(3) as pool:
        for y in pool.map(run, forms * 4):
            assert_same(torch.from_numpy(y), model(x))
        assert run(x[:0]).shape == (0, CLASSES)


def test_the_binding_refuses_what_does_not_fit(folder):
    x, run = image().numpy(), binding(folder)["Model"]()
    for error, message, inputs in [
        (ValueError, r"must be a batch of shape \(8, 10, 10\), got shape \(8, 10, 10\)", [x[0]]),
        (TypeError, "must hold floating-point values, got uint8", [x.astype(np.uint8)]),
        (TypeError, "got 2 in all", [x, x]),
    ]:
        with pytest.raises(error, match=message):
            run(*inputs)
    run.close()
    run.close()
    with pytest.raises(ValueError, match="closed"):
        run(x)
    with pytest.raises(ValueError, match="threads must be from 0"):
        binding(folder)["Model"](2**32)
