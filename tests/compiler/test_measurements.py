"""The figures of the verdict. Clocks are faked or dwarfed, so that no test depends on speed."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

import convswap
from convswap.compiler import inventory, timing
from convswap.compiler import reporting as profile
from convswap.frontend.capture.inputs import Example
from convswap.search import costs as gains
from convswap.support import threads, timer
from convswap.support.timer import Spread

pytestmark = pytest.mark.real_clock
X = torch.ones(1, 4, 8, 8)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    for module in (timer, timing, profile, inventory):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_stalls_count_against_the_faster_model_as_they_do_in_a_loop(clock):
    class Stalling(nn.Module):
        """Loses 4 ms for each 4 ms of work, all at once."""

        def __init__(self, milliseconds):
            super().__init__()
            self.milliseconds, self.worked = milliseconds, 0

        def forward(self, x):
            stalls, self.worked = divmod(self.worked + self.milliseconds, 4)
            clock.now += (self.milliseconds + 4 * stalls) / 1000

    result = timing.time_against_baselines(Stalling(1), Stalling(4), None, Example((X,)))
    assert result.speedup.median == pytest.approx(4)


@pytest.mark.parametrize("share", [0.0, 0.6])
def test_steady_competition_for_the_processors_is_noise(clock, share, monkeypatch, tmp_path):
    class Steady(nn.Module):
        def forward(self, x):
            clock.now += 1
            statistics.write_text(f"7 {round((5 + share * clock.now) * 1e9)} 7\n")

    (statistics := tmp_path / "schedstat").write_text("7 5000000000 7\n")
    monkeypatch.setattr(threads, "SCHEDULER_STATISTICS", statistics)
    result = timing.time_against_baselines(Steady(), Steady(), None, Example((X,)))
    assert result.variation == 0 and result.waiting == pytest.approx(share)
    assert result.noisy == bool(share)


class Scripted(nn.Module):
    """Its calls take these seconds, over and over."""

    def __init__(self, clock, *seconds):
        super().__init__()
        durations = itertools.cycle(seconds)
        self.wait = lambda: setattr(clock, "now", clock.now + next(durations))

    def forward(self, x):
        self.wait()


@pytest.mark.parametrize(
    ("eager", "fast", "rounds"),
    [
        ((0.2,), (0.1,), 3),
        ((0.2,), (0.4,), 3),
        ((0.2,), (0.18,), 5),  # close
        ((0.2, 0.3, 0.4), (0.1,), 5),  # noisy
        ((4,), (2,), 2),
        ((4, 6), (2,), 3),
        ((4,), (3.9,), 5),
        ((0.002,), (0.001,), 40),
    ],
)
def test_a_clear_and_steady_result_takes_fewer_rounds(clock, monkeypatch, eager, fast, rounds):
    monkeypatch.setattr(timing, "seconds_kept_waiting", lambda: 0)
    models = Scripted(clock, *fast), Scripted(clock, *eager)
    result = timing.time_against_baselines(*models, None, Example((X,)))
    assert result.rounds == rounds
    assert result.optimized.median == pytest.approx(fast[0])
    assert result.noisy == (len(eager) > 1)


def test_time_is_divided_between_generated_code_and_named_operations(clock):
    def slow_gelu(x):
        if has_torch_function((x,)):
            return handle_torch_function(slow_gelu, (x,), x)
        clock.now += 0.003
        return x

    class Whole(nn.Module):
        def forward(self, x):
            clock.now += 0.004
            if (launches := timer.NATIVE_SECONDS.get()) is not None:
                launches.append(0.003)
            return slow_gelu(slow_gelu(x))

    native_share, (cost,), _ = profile.profile(Whole(), Example((X,)))
    assert native_share == pytest.approx(0.3)
    assert (cost.operation, cost.calls, cost.share) == ("slow_gelu", 2, pytest.approx(0.6))


def test_the_report_names_what_runs_in_torch():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ConvTranspose3d(len(X), 64, 5, 2))
    report = convswap.optimize(model, X, force="shift").report
    assert 0 < report.native_share < 1
    assert "conv_transpose3d" in [cost.operation for cost in report.torch_costs]
    assert "conv_transpose3d" in str(report)
    assert report.steps == () and report.exact_speedup == report.speedup
    assert convswap.optimize(model, X, force="torch").report.native_share == 0


def test_each_lossy_step_is_timed_against_the_model_without_it(monkeypatch):
    seen = []

    def pretend(models, example):
        for model in models.values():
            row = model.report.layers[0]
            seen.append((round(row.sparsity, 1), bool(row.lossy)))
        return {name: Spread((time,)) for name, time in zip(models, (6, 3, 2), strict=True)}

    monkeypatch.setattr(gains, "time_models", pretend)
    report = convswap.optimize(
        nn.Conv2d(4, 4, 3), X, prune=0.5, calibration="none", force="fft", compress_rate=50
    ).report
    assert seen == [(0, False), (0.5, False), (0.5, True)]
    assert [(step.kind, step.gain) for step in report.steps] == [("pruning", 2), ("fft", 1.5)]
    assert report.exact_speedup == pytest.approx(report.speedup / 3)
