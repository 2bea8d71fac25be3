import copy
import ctypes
import itertools
import os
import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from convswap.backends.cpu import launch, loading, lowering
from convswap.backends.cpu.codegen.compiler import assembly
from convswap.backends.cpu.codegen.sequencer import sequencer_source
from convswap.backends.cpu.codegen.target import host_target, named_target
from convswap.backends.cpu.program import Program
from convswap.ir.ops.moves import Rearrange
from convswap.ir.ops.pool import Pool
from convswap.ir.ops.products import Attention, Strided
from convswap.ir.plan import Choice
from convswap.ir.region import Region
from convswap.runtime.runner import RegionRunner
from tests.cases.implementations import use_target
from tests.cases.operations import native
from tests.cases.regions import assert_right, bottleneck, conv, linear, plan_with, tangle

SHAPE = (1, 32, 14, 14)


@pytest.fixture
def block():
    region = bottleneck()
    return RegionRunner(region, [plan_with(region, SHAPE)])


def test_a_bottleneck_block_is_one_native_call(block, launches):
    assert_right(block, torch.randn(SHAPE))
    assert len(launches) == 1
    assert set(block.implementations(SHAPE).values()) == {"ellr"}


@pytest.mark.parametrize(("images", "per_thread"), [(0, False), (2, False), (1, True), (2, True)])
def test_every_schedule_at_every_batch_size(images, per_thread, launches, set_threads):
    region = tangle()
    plan = plan_with(region, (2, 8, 9, 10), micro_batch=images, per_thread=per_thread)
    runner = RegionRunner(region, [plan])
    cases = list(itertools.product((1, 2, 3), (1, 2, 7)))
    for threads, batch in cases:
        set_threads(threads)
        assert_right(runner, torch.randn(batch, 8, 9, 10))
    assert len(launches) == len(cases)


def test_torch_layers_anywhere_between_stretches():
    region = tangle()
    plan = plan_with(region, (2, 8, 9, 10), "shift", "channels")
    for value in region.convs:
        choices = {**plan.choices, value: Choice("torch", "eager", {"layout": "channels_last"})}
        runner = RegionRunner(region, [replace(plan, choices=choices)])
        assert_right(runner, torch.randn(2, 8, 9, 10))
        assert runner.implementations((2, 8, 9, 10))[value] == "torch"


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pooling(kind):
    x = torch.randn(2, 17, 10, 13)
    x[0, 0, 3, 3], x[0, 1, :4, :4] = float("nan"), -float("inf")
    windows = [((3, 3), (2, 2), (1, 1)), ((2, 2), (2, 2), (1, 0)), ((1, 5), (3, 1), (0, 2))]
    for window, ceil_mode, include_pad in itertools.product(windows, (False, True), (False, True)):
        pool = Pool((0,), kind, *window, ceil_mode, include_pad)
        torch.testing.assert_close(native(pool, x), pool(x), equal_nan=True)


def test_a_huge_pooling_window_is_left_to_torch():
    region = Region(1, (conv((0,), 4, 4), Pool((1,), "max", (2, 2), (2**30, 2**30))), (2,))
    assert_right(RegionRunner(region, [plan_with(region, (1, 4, 3, 3))]), torch.randn(1, 4, 3, 3))


def test_a_large_linear_layer_takes_the_whole_batch(launches, monkeypatch):
    use_target(monkeypatch, replace(host_target(), l3_bytes=1024))
    region = Region(1, (conv((0,), 4, 4), Rearrange((1,), (-1, 1, 1)), linear((2,), 36, 9)), (3,))
    runner = RegionRunner(region, [plan_with(region, (1, 4, 3, 3), "shift")])
    assert_right(runner, torch.randn(6, 4, 3, 3))
    assert len(launches) == 2
    assert_right(runner, torch.randn(40, 4, 3, 3))


def test_outputs_are_never_reused(block):
    (first,) = block(torch.randn(SHAPE))
    kept = first.clone()
    block(torch.randn(SHAPE))
    assert torch.equal(first, kept)


def test_a_large_output_takes_only_memory_that_nothing_holds():
    region, x = Region(1, (conv((0,), 1, 8),), (1,)), torch.randn(1, 1, 1024, 1024)
    block = RegionRunner(region, [plan_with(region, x.shape, "shift")])
    (first,) = block(x)
    address, view, kept = first.data_ptr(), first[0, 1].numpy(), first[0, 1].clone()
    assert first._base is None
    del first
    (second,) = block(-x)
    assert second.data_ptr() != address and (view == kept.numpy()).all()
    del view
    assert block(x)[0].data_ptr() == address
    assert_right(block, 2 * x)


def test_unaligned_and_channels_last_inputs(block):
    assert_right(block, torch.randn(1 + 32 * 14 * 14)[1:].view(SHAPE))
    x = torch.randn(SHAPE).contiguous(memory_format=torch.channels_last)
    assert_right(block, x)
    assert block(x, channels_last=True)[0].is_contiguous(memory_format=torch.channels_last)


def test_inputs_that_do_not_fit_are_left_to_the_original(block, launches):
    x = torch.randn(SHAPE)
    for unfit in (x[:, 1:], x[0], x[:0], x.double(), x.to("meta")):
        assert block(unfit) is None
    assert not launches


def test_a_plan_from_elsewhere_is_adapted():
    region = Region(1, (conv((0,), 4, 4, 3), conv((1,), 4, 4), conv((2,), 4, 4)), (3,))
    choices = {
        1: Choice("ellr", "strips", {"rows": 10**9, "vectors": -1}),
        2: Choice("shift", "a later method"),
        3: Choice("winograd", "tiles"),
    }
    runner = RegionRunner(region, [replace(plan_with(region, (1, 4, 5, 5)), choices=choices)])
    with pytest.warns(UserWarning, match="cannot run as planned"):
        assert_right(runner, torch.randn(1, 4, 5, 5))
    assert runner.implementations((1, 4, 5, 5)) == {1: "ellr", 2: "shift", 3: "torch"}


def test_copies_and_pickles(block):
    assert_right(block, torch.randn(SHAPE))
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert_right(twin, torch.randn(SHAPE))


@pytest.mark.parametrize("has_openmp", [True, False])
def test_concurrent_callers(block, has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(launch, "torch_pool", lambda: None)
    inputs = [torch.randn(1 + i % 3, *SHAPE[1:]) for i in range(48)]
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda x: assert_right(block, x), inputs))) == len(inputs)


def test_the_floating_point_mode_is_restored(block):
    block(torch.randn(SHAPE))
    assert (torch.full((100_000,), 1e-30) * 1e-10).all()


_SCRIPT = """
import os, signal, numpy, torch
from tests.cases.regions import Weights, bottleneck, plan_with
from convswap.runtime.runner import RegionRunner, building_at_once

torch.set_num_threads(4)
region = bottleneck(256)
runner = RegionRunner(region, [plan_with(region, (2, 256, 14, 14), "shift")])
inputs = [torch.randn(2, 256, 14, 14), torch.randn(1, 256, 9, 9)]
expected = [region.reference(x)[0].numpy() for x in inputs]
runner(inputs[0])
child = os.fork()
signal.alarm(600)
for x, y in list(zip(inputs, expected)) * 5:
    with building_at_once():
        assert numpy.allclose(runner(x)[0].numpy(), y, atol=1e-3)
if child:
    assert os.waitpid(child, 0)[1] == 0
    print("both right")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("limit", [{}, {"OMP_THREAD_LIMIT": "1"}])
def test_forked_workers_and_thread_limits(limit):
    command, folder = [sys.executable, "-c", _SCRIPT], Path(__file__).parents[2]
    run = subprocess.run(
        command, cwd=folder, env=os.environ | limit, capture_output=True, text=True
    )
    assert run.stdout == "both right\n", run.stderr


def test_the_clock_reads_a_counter_on_arm():
    assert "CNTVCT_EL0" in assembly(sequencer_source(arm := named_target("aarch64")), arm)


@pytest.fixture
def chunks(monkeypatch):
    """Into how many each thread's share is cut, for every kernel call that is lowered."""
    counts, program_of = [], Program.of

    def noted(placed, *rest):
        counts.extend(count for _, _, count in placed)
        return program_of(placed, *rest)

    monkeypatch.setattr(Program, "of", noted)
    return counts


@pytest.mark.parametrize(
    ("inputs", "outputs", "side", "is_cut"),
    [(256, 64, 56, True), (512, 2048, 7, True), (2048, 256, 5, False), (16, 16, 56, False)],
)
def test_only_long_layers_that_lose_little_by_it_are_cut_into_chunks(
    inputs, outputs, side, is_cut, chunks, set_threads
):
    set_threads(1)
    region, shape = Region(1, (conv((0,), inputs, outputs),), (1,)), (1, inputs, side, side)
    assert_right(RegionRunner(region, [plan_with(region, shape, "shift")]), torch.randn(shape))
    assert (max(chunks) > 1) == is_cut


@pytest.mark.parametrize(("tokens", "is_cut"), [(256, True), (16, False)])
def test_long_attention_is_cut_into_chunks(tokens, is_cut, chunks, set_threads):
    set_threads(1)
    heads, shape = Strided.dense(2, 32, tokens), (1, 64, 1, tokens)
    attention = Attention((1, 1, 1), (heads,) * 3, heads, shape[1:], scale=0.1)
    region = Region(1, (conv((0,), 64, 64), attention), (2,))
    assert_right(RegionRunner(region, [plan_with(region, shape, "shift")]), torch.randn(shape))
    assert (chunks[-1] > 1) == is_cut


@pytest.mark.parametrize("schedule", [{}, {"micro_batch": 1, "per_thread": True}])
def test_threads_that_are_delayed_at_random_change_no_bit(
    schedule, chunks, monkeypatch, set_threads
):
    set_threads(5)
    region, shape, draws = bottleneck(64), (1, 64, 28, 28), random.Random(0)
    monkeypatch.setattr(lowering, "CHUNK_VECTORS", 100)
    runner = RegionRunner(region, [plan_with(region, shape, **schedule)])
    x = torch.randn(7, *shape[1:])
    assert_right(runner, x)
    assert max(chunks) > 1
    (expected,) = runner(x)

    def late(worker, call, threads):
        def work(thread, delay):
            time.sleep(delay)
            ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(worker.address)(call, thread, 5)

        with ThreadPoolExecutor(5) as pool:
            list(pool.map(work, range(5), [draws.choice([0, 1e-4, 1e-3, 5e-3]) for _ in range(5)]))

    # Wherever a thread would yield or sleep, it now stalls for a while.
    stall = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: time.sleep(draws.random() / 1000) or 0)
    address = ctypes.cast(stall, ctypes.c_void_p).value
    monkeypatch.setattr(loading, "waiting_functions", lambda: (address, address))
    monkeypatch.setattr(loading, "usable_threads", lambda: 5)
    monkeypatch.setattr(loading, "launch", late)
    for _ in range(20):
        assert torch.equal(runner(x)[0], expected)
