from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from convswap.backends.base import Timer
from convswap.backends.cpu.backend import CpuBackend, cpu_backend
from convswap.backends.cpu.codegen import compiler
from convswap.ir.plan import Choice
from convswap.ir.region import Region
from convswap.runtime.runner import RegionRunner
from convswap.support.comparing import scaled_error
from convswap.support.errors import ParityError
from convswap.tuning import layer, search, trials
from convswap.tuning.planner import Kind, RegionCall, cheapest_path, plan_regions
from convswap.tuning.rules import load_rules
from tests.cases.implementations import find
from tests.cases.int8 import int8_layer
from tests.cases.regions import bottleneck, conv

SHAPE = (2, 32, 8, 8)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSWAP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def plan(region, **options):
    return plan_regions([RegionCall(region, [SHAPE])], rules=load_rules(None), **options)[0][:2]


def one_conv(**options):
    return Region(1, (conv((0,), 32, 16, name="only", **options),), (1,))


def break_ellr(monkeypatch):
    ellr = find("ellr", "strips")
    monkeypatch.setattr(ellr, "pack", lambda at, w, b: type(ellr).pack(ellr, at, w * 1.01, b))


@pytest.mark.real_clock
def test_torch_always_competes_and_the_plan_runs():
    region = bottleneck()
    region_plan, decisions = plan(region)
    for decision in decisions:
        timed = {each.implementation for each in decision.candidates if each.seconds}
        assert {"torch", "ellr"} <= timed
    x = torch.randn(SHAPE)
    assert scaled_error(RegionRunner(region, [region_plan])(x)[0], region.reference(x)[0]) < 1e-5


def test_force_applies_where_it_is_valid_and_says_why_not_elsewhere():
    reduce, spatial, _ = plan(bottleneck(), force="winograd")[1]
    assert (spatial.choice.implementation, spatial.reason) == ("winograd", "forced")
    assert "winograd declined: needs a 3x3 kernel" in reduce.reason


def test_a_wrong_kernel_is_reported_or_raises_under_force(monkeypatch):
    break_ellr(monkeypatch)
    (decision,) = plan(one_conv())[1]
    assert decision.choice.implementation != "ellr"
    assert "ellr failed parity" in decision.reason
    with pytest.raises(ParityError, match="only: ellr"):
        plan(one_conv(), force="ellr")


def test_a_remembered_choice_is_still_verified(monkeypatch):
    region = one_conv()
    plan(region, force="ellr")
    break_ellr(monkeypatch)
    with pytest.raises(ParityError):
        plan(region, force="ellr")


def test_timings_are_reused_until_something_changes(monkeypatch, set_threads):
    timed = []
    monkeypatch.setattr(layer, "Tuner", lambda *a, **k: timed.append(1) or trials.Tuner(*a, **k))
    region = one_conv()
    set_threads(2)
    assert plan(region) == plan(region)
    assert len(timed) == 1
    plan(one_conv(zeros=0.9))
    set_threads(1)
    plan(region)
    assert len(timed) == 3


def test_int8_layers_share_timings_only_if_their_zeros_lie_alike():
    op = conv((0,), 64, 64)

    def key(kept):
        integers = kept[..., None, None].long()
        spec, weight, bias, _ = int8_layer(
            op.spec((1, 64, 8, 8), torch.float32, "cpu"), integers=integers
        )
        alike = replace(op, weights=lambda: (weight, bias))
        return layer.Layer(alike, spec, layer.TuningSettings(load_rules(None))).key

    def quarter(columns):
        return torch.rand(64 * columns).argsort().view(64, columns) < 16 * columns

    def even_rows():
        return torch.rand(64, 4, 16).argsort().flatten(1) < 4

    in_blocks = quarter(16).repeat_interleave(4, 1)
    assert len({key(quarter(64)), key(in_blocks), key(even_rows())}) == 3
    assert key(even_rows()) == key(even_rows())


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:-9] + b"\xff" + data[-8:]]
)
def test_a_damaged_cache_costs_only_time(own_cache, damage):
    region = one_conv()
    compiler._loaded.clear()
    plan(region, force="ellr")
    compiler._loaded.clear()
    entries = [path for path in own_cache.rglob("*") if path.is_file()]
    assert {path.parent.name for path in entries} == {"kernels", "timings"}
    for path in entries:
        path.write_bytes(damage(path.read_bytes()))
    assert plan(region, force="ellr")[1][0].choice.implementation == "ellr"


def test_an_unusable_cache_folder_costs_only_time(own_cache):
    own_cache.write_text("a file, where the folder should be")
    assert plan(one_conv(), force="ellr")[1][0].choice.implementation == "ellr"


@pytest.mark.parametrize(("conversion", "middle"), [(0.0, "torch"), (0.3, "shift")])
def test_a_layout_change_must_pay_for_itself(conversion, middle):
    native = Choice("shift", "strips")
    in_torch = Choice("torch", "eager", {"layout": "channels_last"})
    contenders = [
        [(1.0, native), (2.0, in_torch)],
        [(0.5, in_torch), (1.0, native)],
        [(1.0, native)],
    ]
    path = cheapest_path(contenders, [conversion] * 4, Kind.NCHW, cpu_backend())
    assert [choice.implementation for choice in path] == ["shift", middle, "shift"]


def test_further_tilings_go_to_the_layers_that_take_the_time(monkeypatch):
    def timer(backend, routine, inputs, shared):
        return Timer(lambda: inputs[0][0].numel() * 1e-9, inputs)

    monkeypatch.setattr(CpuBackend, "timer", timer)
    monkeypatch.setattr(search, "FURTHER_TILINGS", 2)
    settings = layer.TuningSettings(load_rules(), "shift")
    op = conv((0,), 16, 16)
    small, large = (
        layer.Layer(op, op.spec((1, 16, size, size), torch.float32, "cpu"), settings)
        for size in (12, 48)
    )
    search.measure_layers([small, large], lambda done, total: None)
    tried = [
        [t.choice.method for t in each.trials if t.implementation == "shift"]
        for each in (small, large)
    ]
    assert tried == [["channels", "strips"], ["channels", "strips", "strips", "strips"]]


@pytest.mark.parametrize(("leader_again", "expected"), [(5.0, 4.8), (2.0, 12.0), (400.0, 4.0)])
def test_a_later_heat_follows_drift_but_not_a_stall(leader_again, expected, monkeypatch):
    timings = iter([{0: 4.0}, {0: 6.0, 1: leader_again}])
    monkeypatch.setattr(trials.Stopwatch, "run", lambda stopwatch, budget: next(timings))
    op = conv((0,), 16, 16)
    spec = op.spec((1, 16, 12, 12), torch.float32, "cpu")
    tuner = trials.Tuner(spec, op.weights, 0.5, {"shift": {}})
    with cpu_backend().compiler() as pool:
        for _ in range(2):
            tuner.enter(tuner.untried[:1], pool)
            tuner.judge()
    assert [trial.seconds for trial in tuner.trials] == pytest.approx([4.0, expected])


def test_a_stalled_first_showing_is_repeated(monkeypatch):
    timings = iter([9.0, 3.0, 8.0, 1.0, 1.1, 1.2])
    monkeypatch.setattr(CpuBackend, "timer", lambda *_: Timer(lambda: next(timings), []))
    monkeypatch.setattr("convswap.tuning.timing.seconds_kept_waiting", lambda: 0.0)
    op = conv((0,), 16, 16)
    spec = op.spec((1, 16, 12, 12), torch.float32, "cpu")
    tuner = trials.Tuner(spec, op.weights, 0.5, {"shift": {}})
    with cpu_backend().compiler() as pool:
        tuner.enter(tuner.untried[:1], pool)
        tuner.judge()
    assert [trial.seconds for trial in tuner.trials] == [1.1]


def test_the_caches_are_prepared_before_every_run(monkeypatch):
    events, timer = [], Timer(lambda: events.append("run") or 1.0, [])
    monkeypatch.setattr(CpuBackend, "prepare_caches", lambda _, size, timer: events.append(size))
    monkeypatch.setattr(CpuBackend, "timer", lambda *_: timer)
    op = conv((0,), 16, 16)
    spec = op.spec((1, 16, 12, 12), torch.float32, "cpu")
    tuner = trials.Tuner(spec, op.weights, 0.5, {"shift": {}}, evict_bytes=4)
    with cpu_backend().compiler() as pool:
        tuner.enter(tuner.untried[:2], pool)
        tuner.judge()
    assert {before for before, event in pairwise(events) if event == "run"} == {0, 4}
