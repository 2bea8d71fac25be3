"""Unplanned sizes: served at once by general layers, and later by kernels of their own."""

import itertools
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.backend import CpuBackend
from convswap.backends.cpu.codegen import compiler
from convswap.backends.cpu.codegen.memory import SharedArrays
from convswap.frontend.module.wrapper import graphs_of, plain_copy
from convswap.ir.plan import Choice
from convswap.ir.region import Region
from convswap.runtime import runner as runner_module
from convswap.runtime.building import Blueprint
from convswap.runtime.runner import RegionRunner, building_at_once
from convswap.support.comparing import scaled_error
from tests.cases.graphs import Net
from tests.cases.regions import bottleneck, conv, plan_with, tangle

PLANNED = (1, 32, 14, 14)


@pytest.fixture(autouse=True)
def new_sizes_are_built_at_once(monkeypatch):
    """Not here. Nor may what happens depend on the clock: one step of packing in each call."""
    monkeypatch.setattr(Blueprint, "least_eager_seconds", lambda *_: 0)


def runner_for(region, shape=PLANNED):
    return RegionRunner(region, [plan_with(region, shape, "shift", "channels")])


def image(side):
    return torch.randn(1, 32, side, 3)


def assert_right(runner, x):
    before = x.clone()
    for actual, expected in zip(runner(x), runner.region.reference(x), strict=True):
        assert scaled_error(actual, expected) < 1e-5 and actual.is_contiguous()
    assert torch.equal(x, before)


def pack(runner, x):
    """The number of calls that were left to the original."""
    return next(calls for calls in range(100) if runner(x) is not None)


def settle(runner, x):
    pack(runner, x)
    for _ in range(5):
        runner(x)
    while runner._building:
        runner(x)
    return set(runner.implementations(tuple(x.shape)).values())


def test_a_new_size_goes_from_the_original_through_general_layers_to_its_own(launches, monkeypatch):
    threads, compiled = set(), compiler.cached_object
    monkeypatch.setattr(
        compiler, "cached_object", lambda *a: threads.add(threading.get_ident()) or compiled(*a)
    )
    runner, x = runner_for(bottleneck()), image(23)
    assert pack(runner, x) == 9  # each layer is folded, packed and verified
    launches.clear()
    assert_right(runner, x)
    assert len(launches) == 3 and runner._building is None  # a size may never come back
    threads.clear()
    assert settle(runner, x) == {"shift"}
    assert threads and threading.get_ident() not in threads
    launches.clear()
    assert_right(runner, x)
    assert len(launches) == 1


@pytest.mark.parametrize("onednn", [True, False])
def test_general_layers_serve_every_size_and_batch(onednn, launches, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    same = replace(conv((0,), 8, 8, 3, stride=(2, 2)), same_padding=True)
    for region in (tangle(), Region(1, (same, conv((1,), 8, 1), conv((2, 2), 1, 1, 3)), (3,))):
        runner = runner_for(region, (2, 8, 9, 10))
        pack(runner, torch.randn(1, 8, 5, 5))
        for shape in ((1, 8, 1, 1), (3, 8, 2, 1), (2, 8, 1, 17), (5, 8, 12, 7), (1, 8, 40, 33)):
            assert_right(runner, torch.randn(shape))
        assert launches and not runner._ready
        launches.clear()


def test_sizes_share_their_packed_weights():
    runner = runner_for(bottleneck(128), (1, 128, 14, 14))
    with building_at_once():
        for side in (14, 9):
            assert_right(runner, torch.randn(1, 128, side, side))
    large = [
        {c.ctypes.data for c in ready.executable.stages[0].work.constants if c.nbytes > 4096}
        for ready in runner._ready.values()
    ]
    assert len(large[0]) == 3 and large[0] == large[1]


def test_only_equal_bits_are_shared():
    store, zeros = SharedArrays(), np.zeros((64, 80), np.float32).T
    nearly = zeros.copy()
    nearly[0, 1] = -0.0
    (first,) = store.place([zeros])
    again, other = store.place([zeros.copy(), nearly])
    assert again is first and other.tobytes() == nearly.tobytes() != first.tobytes()


@pytest.mark.parametrize(
    "limits", [{"_UNPLANNED_SIZES": 1}, {"_MEMORY_FACTOR": 0, "_LEAST_MEMORY": 1}]
)
def test_kernels_are_bounded_and_only_idle_ones_are_displaced(limits, monkeypatch):
    for name, limit in limits.items():
        monkeypatch.setattr(runner_module, name, limit)
    runner = runner_for(Region(1, (conv((0,), 32, 8),), (1,)))
    first, second = image(4), image(5)
    assert settle(runner, first) == {"shift"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(100):
            assert_right(runner, first)
            assert_right(runner, second)
    assert len(caught) == 1 and runner._building is None
    for _ in range(70):
        runner(second)
    assert settle(runner, second) == {"shift"}
    assert len(runner._ready) == 1


def test_what_is_remembered_of_passing_sizes_is_bounded():
    runner = runner_for(Region(1, (conv((0,), 32, 8),), (1,)))
    for height, width in itertools.product(range(1, 13), repeat=2):
        pack(runner, torch.randn(1, 32, height, width))
    assert len(runner._general) == len(runner._misses) == 128


def test_many_sizes_in_rotation_do_not_start_builds():
    runner = runner_for(Region(1, (conv((0,), 32, 8),), (1,)))
    for side in [*range(1, 9)] * 20:
        pack(runner, image(side))
    assert runner._building is None and not runner._ready


def test_a_failed_build_warns_and_general_layers_carry_on(monkeypatch):
    def fail(*_):
        attempts.append(1)
        raise MemoryError("no room")

    attempts = []
    monkeypatch.setattr(CpuBackend, "build_nearest", fail)
    runner, x = runner_for(bottleneck()), image(6)
    with pytest.warns(UserWarning, match="MemoryError: no room"):
        assert settle(runner, x) == settle(runner, x) == {"general"}
    assert_right(runner, x)
    assert len(attempts) == 1


def test_a_lossy_plan_is_never_stood_in_for():
    region = Region(1, (conv((0,), 32, 8, 5),), (1,))
    choices = {1: Choice("fft", "ops", lossy={"compress_rate": 50})}
    runner, x = (
        RegionRunner(region, [replace(plan_with(region, PLANNED), choices=choices)]),
        image(9),
    )
    assert scaled_error(runner(x)[0], region.reference(x)[0]) > 1e-2


def test_an_int8_model_rounds_alike_before_and_after_its_kernels(launches):
    layers = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 16, 1)]
    model, images = nn.Sequential(*layers).eval(), torch.randn(16, 16, 12, 12)
    fast = convswap.optimize(model, images[:1], precision="int8", calibration=images, force="shift")
    x = torch.randn(1, 16, 9, 15).clamp(-2, 2)
    launches.clear()
    in_general = fast(x)
    assert len(launches) == 2
    with building_at_once():
        in_kernels = fast(x)
    assert len(launches) == 3
    assert scaled_error(in_general, in_kernels) < scaled_error(plain_copy(fast)(x), in_kernels) / 2


def test_a_float_region_does_not_send_an_int8_model_to_the_original():
    def forward(self, x):
        return self.b(self.a(x).cumsum(3))

    model = Net(forward, a=nn.Conv2d(16, 32, 3), b=nn.Conv2d(32, 16, 1)).eval()
    images, x = torch.randn(16, 16, 12, 12), torch.randn(1, 16, 9, 15).clamp(-2, 2)
    options = {"precision": "int8", "calibration": images, "force": "shift", "keep": "b"}
    fast = convswap.optimize(model, images[:1], **options)
    assert len(graphs_of(fast)[0].plans) == 2
    first = fast(x)
    with building_at_once():
        assert scaled_error(first, fast(x)) < scaled_error(first, plain_copy(fast)(x)) / 4


def test_without_a_spare_thread_calls_compile_the_kernels(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    runner, x = runner_for(bottleneck()), image(6)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert settle(runner, x) == {"shift"}


def test_many_threads_at_many_sizes():
    runner = runner_for(Region(1, (conv((0,), 32, 8),), (1,)))
    settle(runner, image(1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: assert_right(runner, x), [image(2 + i % 3) for i in range(200)]))


_SCRIPT = """
import os, signal, sys, numpy, torch
from tests.cases.graphs import Net
from tests.cases.regions import bottleneck, plan_with
from convswap.runtime.runner import RegionRunner

signal.alarm(300)
torch.set_num_threads(3)
region = bottleneck(64)
runner = RegionRunner(region, [plan_with(region, (1, 64, 14, 14), "shift")])
x, other = torch.randn(1, 64, 41, 41), torch.randn(1, 64, 5, 8)
expected = region.reference(x)[0].numpy()

def start_building(x):
    while not runner._building:
        runner(x)

plan = plan_with(region, x.shape, "shift")
del plan.choices[2]  # which torch then runs
mixed = RegionRunner(region, [plan])
mixed(x)
runner(torch.randn(1, 64, 14, 14))
if not os.fork():  # before anything is packed for other sizes
    signal.alarm(300)
    mixed(x)
    os._exit(not numpy.allclose(runner(x)[0].numpy(), expected, atol=1e-3))
assert os.wait()[1] == 0

start_building(x)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    while runner._building:
        runner(x)
    start_building(other)
    for _ in range(4):
        runner(other)
    assert torch.get_num_threads() == 3
else:
    signal.alarm(300)
    while set(runner.implementations(x.shape).values()) != {"shift"}:
        assert numpy.allclose(runner(x)[0].numpy(), expected, atol=1e-3)
print("done", flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forking_and_exiting_in_the_middle_of_a_build():
    command, folder = [sys.executable, "-W", "ignore", "-c", _SCRIPT], Path(__file__).parents[2]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (run.stdout, run.stderr, run.returncode) == ("done\n" * 2, "", 0)
