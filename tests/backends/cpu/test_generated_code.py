"""The generated code itself: its memory accesses, its instructions and its division of work."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from convswap.backends.cpu.codegen.compiler import assembly
from convswap.backends.cpu.codegen.kernel import CHUNK_WORD, TABLE_WORDS
from convswap.backends.cpu.codegen.target import Target, _host_target, named_target
from convswap.backends.cpu.kernels.generated import Generated
from convswap.ir.activations import EVERY_KIND, Activation
from convswap.ir.ops.elementwise import Pointwise
from convswap.ir.spec import ConvSpec
from tests.cases.convs import CASES, padded, random_layer
from tests.cases.implementations import find, implementations
from tests.cases.operations import native

TARGETS = {
    "avx512": (r"vfmadd\w+\s.*%zmm", None),
    "avx2": (r"vfmadd\w+\s.*%ymm", "zmm"),
    "aarch64": (r"fmla\s+v\d+\.4s", None),
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_access_out_of_bounds():
    command, root = [sys.executable, "-m", "tests.cases.guarded_run"], Path(__file__).parents[3]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert run.returncode == 0, (run.stdout.splitlines()[-1:], run.stderr)
    assert len(run.stdout.splitlines()) > 100


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_compiles_to_its_own_instructions(name):
    target, (wanted, unwanted) = named_target(name), TARGETS[name]
    for implementation in (each for each in implementations(target) if isinstance(each, Generated)):
        specs = (CASES[case] for case in ("narrow_map", "depthwise", "linear", "wide_pointwise"))
        spec = next((each for each in specs if not implementation.refusal(each)), None)
        if implementation.operands == ("float",):
            weight, bias, _ = random_layer(spec)
            step = implementation.build(spec, weight, bias, implementation.tilings(spec, 0.5)[0])
            text = assembly(step.kernel.source, target)
            assert re.search(wanted, text)
            assert unwanted is None or unwanted not in text
            # Constants can be loaded any distance from the code.
            assert not re.search(r"\(%rip\)|\badrp\b", text)
            # A call would be to a symbol that nothing resolves.
            assert not re.search(r"^\s+(callq?|bl)\s", text, re.MULTILINE)


def test_a_server_name_does_not_turn_on_sve():
    target = Target.of("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon")
    spec, strips = CASES["narrow_map"], find("shift", "strips", target)
    built = strips.build(spec, *random_layer(spec)[:2], strips.tilings(spec, 1.0)[0])
    assert not re.search(r"\b[zp]\d+\.[bhsd]", assembly(built.kernel.source, target))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_activations_over_the_whole_range(kind):
    activation = Activation(kind, low=0.0, high=6.0, slope=0.2)
    extremes = torch.tensor([0.0, 88.5, 89.5, 200.0, 1e10, 1e30, float("nan")])
    x = torch.cat([torch.linspace(-30, 30, 4001), extremes, -extremes]).view(1, 1, 1, -1)
    actual = native(Pointwise((0,), activation), x)
    expected = activation(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(
    ("name", "method", "spec"),
    [
        ("ellr", "strips", ConvSpec(1, 64, 256, (56, 56), (1, 1))),
        ("ellr", "strips", ConvSpec(1, 32, 512, (7, 7), (3, 3), padding=padded(1))),
        ("shift", "strips", ConvSpec(1, 3, 64, (224, 224), (7, 7), (2, 2), padded(3))),
        ("shift", "channels", ConvSpec(1, 64, 2048, (7, 7), (1, 1))),
        ("winograd", "tiles", ConvSpec(1, 64, 64, (56, 56), (3, 3), padding=padded(1))),
        ("winograd", "tiles", ConvSpec(1, 256, 256, (14, 14), (3, 3), padding=padded(1))),
        (
            "depthwise",
            "channels",
            ConvSpec(1, 144, 144, (56, 56), (3, 3), padding=padded(1), groups=144),
        ),
    ],
)
def test_one_image_is_shared_evenly_among_many_threads(name, method, spec, threads, monkeypatch):
    """Some tiling on offer writes each output exactly once, and no thread gets twice its share."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    implementation, (weight, bias, (x,)) = find(name, method), random_layer(spec)
    largest_shares = []
    for tiling in implementation.tilings(spec, 0.5):
        step = implementation.build(spec, weight, bias, tiling)
        written = np.array([_written_by(step, x, thread, threads) for thread in range(threads)])
        assert (written.sum(0) == 1).all()
        largest_shares.append(written.mean(1).max())
    assert min(largest_shares) <= 2 / threads


def _written_by(step, x, thread, threads):
    output = np.full(np.prod(step.kernel.output.shape), np.nan, np.float32)
    constants = [np.ascontiguousarray(each) for each in step.constants]
    tensors = np.zeros(TABLE_WORDS, np.int64)
    tensors[[0, 2]] = x.data_ptr(), output.ctypes.data
    addresses = np.array([each.ctypes.data for each in constants], np.int64)
    scratch, code = (
        np.zeros(step.kernel.scratch_bytes, np.uint8),
        step.kernel.compile(),
    )
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(code.address)
    for chunk in range(3):
        tensors[CHUNK_WORD:] = chunk, 3
        kernel(tensors.ctypes.data, addresses.ctypes.data, 1, thread, threads, scratch.ctypes.data)
    return ~np.isnan(output)


def test_an_arm_hosts_dot_products_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr("convswap.backends.cpu.codegen.target.CPU_INFO", tmp_path / "cpuinfo")
    for features, found in (("fp asimd asimddp sha512", True), ("fp asimd", False)):
        (tmp_path / "cpuinfo").write_text(f"Features\t: {features}\n")
        assert _host_target.__wrapped__(1).has("dotprod") == found
