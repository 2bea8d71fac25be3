"""Models that keep an anchor grid on themselves, and state that only looks like such a cache."""

import copy
import pickle
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import convswap
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import graphs_of
from tests.cases.graphs import (
    Net,
    assert_behaves,
    assert_falls_back,
    assert_same,
    conv,
    forced,
    image,
    no_warnings,
)

NETWORKS = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "networks.py"))


def grid_for(y):
    rows, columns = (torch.arange(n).type_as(y) + 0.5 for n in y.shape[2:])
    return rows[:, None] * columns + y.new_full(y.shape[2:], 2)


def keyed_by_shape(m, x):
    y = m.conv(x)
    if m.key != y.shape:
        m.grid, m.key = grid_for(y), y.shape
    return y * m.grid


def keyed_by_numbers(m, x):
    y = m.conv(x)
    if m.height != y.size(2) or m.width != y.size(3):
        m.grid, m.height, m.width = grid_for(y), y.size(2), y.size(3)
    return y * m.grid


def keyed_by_the_grid(m, x):
    y = m.conv(x)
    if m.grid is None or m.grid.shape[-2:] != y.shape[-2:]:
        m.grid = grid_for(y)
    return y * m.grid


def one_for_each_level(m, x):
    levels = [y := m.conv(x), y[..., ::2, ::2]]
    for i, level in enumerate(levels):
        if m.grids[i].shape != level.shape[2:]:
            m.grids[i] = grid_for(level)
    return [level * grid for level, grid in zip(levels, m.grids, strict=True)]


def caching(forward):
    state = {"key": None, "grid": None, "height": 0, "width": 0, "misses": 0}
    return Net(forward, conv=conv(), grids=[torch.empty(0)] * 2, **state).eval()


def traces(model, x):
    return capture(model, example_for(model, x)).traces


@pytest.mark.parametrize("called_on", [None, (2, 10, 10), (1, 6, 4)])
@pytest.mark.parametrize(
    "forward", [keyed_by_shape, keyed_by_numbers, keyed_by_the_grid, one_for_each_level]
)
def test_a_model_with_a_cache_is_one_graph_for_any_size(forward, called_on):
    model = caching(forward)
    if called_on:
        model(image(*called_on))
    fast = forced(model)
    assert [graph.trace.path for graph in graphs_of(fast)] == [""]
    with no_warnings():
        for x in (image(), image(3, 13, 7), image()):
            assert_behaves(fast, model, x)


def first_frame(m, x):
    if m.key != x.shape:
        m.grid, m.key = x * 2, x.shape
    return m.conv(x) - m.grid


def never_refreshed(m, x):
    if m.grid is None:
        m.grid = grid_for(x).mean()
    return m.conv(x) * m.grid


def counting_misses(m, x):
    if m.key != x.shape:
        m.grid, m.key, m.misses = grid_for(x), x.shape, m.misses + 1
    return m.conv(x) * m.grid * m.misses


def other_on_a_miss(m, x):
    if miss := m.key != x.shape:
        m.grid, m.key = grid_for(x), x.shape
    return m.conv(x) * m.grid + miss


def left_for_the_caller(m, x):
    m.grid = grid_for(x)
    return m.conv(x)


def branching_on_size_too(m, x):
    return keyed_by_shape(m, x) * (2 if x.size(2) == 13 else 1)


@pytest.mark.parametrize(
    "forward",
    [
        *(first_frame, never_refreshed, counting_misses),
        *(other_on_a_miss, left_for_the_caller, branching_on_size_too),
    ],
)
def test_other_state_stays_python(forward):
    model = caching(forward)
    assert [trace.path for trace in traces(model, image())] == ["conv"]
    assert (model.key, model.grid, model.misses) == (None, None, 0)
    if forward is not never_refreshed:  # from then on its grid is an ordinary constant
        model(image())
        assert [trace.path for trace in traces(model, image())] == ["conv"]


def test_a_cache_that_python_around_it_could_read_stays_python():
    model = Net(lambda m, x: m.head(x) + x.max().item() * m.head.grid, head=caching(keyed_by_shape))
    assert [trace.path for trace in traces(model.eval(), image())] == ["head.conv"]


@pytest.mark.parametrize("forward", [keyed_by_shape, one_for_each_level])
def test_the_original_may_fill_its_cache_without_losing_the_fast_path(forward):
    model = caching(forward)
    fast = forced(model)
    with no_warnings():
        for size in (10, 6):
            with torch.autocast("cpu"):
                assert_falls_back(fast, model, image(2, size, size))
            assert_behaves(fast, model, image(2, 8, 8))
        for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
            assert_behaves(twin, model, image())


def operations_in_a_call(fast, x):
    with torch.profiler.profile() as profile:
        fast(x)
    return {event.name for event in profile.events()}


def test_a_grid_is_computed_once_for_each_size():
    fast = forced(caching(keyed_by_shape))
    sizes = (6, 10, 6, 10)
    computed = ["aten::arange" in operations_in_a_call(fast, image(2, n, n)) for n in sizes]
    assert computed == [True, False, False, False]


@pytest.mark.parametrize("use", [lambda y, grid: (y, grid[1:]), lambda y, grid: grid.add_(y[0, 0])])
def test_a_grid_that_is_returned_or_written_is_new_in_each_call(use):
    model = Net(lambda m, x: use(m.conv(x), grid_for(x)), conv=conv()).eval()
    fast = forced(model)
    for _ in range(2):
        fast(image())[-1].zero_()
        assert_behaves(fast, model, image())


def test_a_grid_follows_new_weights():
    def forward(m, x):
        return m.conv(x) * (grid_for(x) * m.gain)

    model = Net(forward, conv=conv(), gain=torch.nn.Parameter(torch.ones(1))).eval()
    fast = forced(model)
    model.gain.data += 1
    fast.load_state_dict(model.state_dict())
    assert_behaves(fast, model, image())


@pytest.mark.parametrize("forward", [keyed_by_shape, one_for_each_level])
def test_it_is_saved_whole_and_without_its_cache(forward, tmp_path):
    model = caching(forward)
    model(image(1, 6, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        convswap.save(forced(model), path := tmp_path / "model.safetensors")
    model(image())
    for loaded in (convswap.load(path), convswap.load(path, model)):
        for x in (image(), image(3, 13, 7)):
            assert_behaves(loaded, model, x)
        assert_same(loaded(x := image().requires_grad_()), model(x))


def test_the_detector_and_its_grid_are_one_native_call(launches):
    model = NETWORKS["detector"](width=4, classes=3)
    fast = forced(model, torch.randn(1, 3, 32, 32))
    (graph,) = graphs_of(fast)
    assert graph.trace.caches == ("head.anchors", "head.cached_for", "head.strides")
    assert len(graph.review().program.graph.nodes) == 5
    launches.clear()
    assert_behaves(fast, model, torch.randn(2, 3, 32, 32))
    assert len(launches) == 1
