"""Graph replay, on an imitation of CUDA graphs and on the real ones."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from convswap.backends import cuda as gpu
from convswap.backends.cuda.backend import Recording, Replay
from convswap.ir.ops.conv import Conv
from convswap.ir.ops.pool import Pool
from convswap.ir.plan import Choice, RegionPlan, Schedule
from convswap.ir.region import Region
from convswap.runtime.runner import RegionRunner
from convswap.support.comparing import scaled_error
from convswap.support.timer import Spread
from convswap.tuning import in_place as in_place
from convswap.tuning import planner
from convswap.tuning.rules import load_rules
from tests.cases import simulated_graphs
from tests.cases.convs import CASES, RELU, padded, random_layer
from tests.cases.implementations import accepting

NEEDS_GPU = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    if request.param == "cpu":
        simulated_graphs.install(monkeypatch)
    return request.param


class Doubler:
    """Counts the times that its Python runs: twice for a capture, and never for a replay."""

    calls = 0

    def __call__(self, inputs):
        self.calls += 1
        return [2 * inputs[0]]


def test_replays_follow_their_inputs_and_own_their_outputs(device):
    replay, double = Replay([(2, 3)]), Doubler()
    inputs = [torch.randn(3, 2, device=device).T, *torch.randn(3, 2, 3, device=device)]
    with torch.inference_mode():
        outputs = replay(double, inputs[:1])
    outputs += [replay(double, [x])[0] for x in inputs[1:]]
    assert double.calls == 2
    assert all(torch.equal(y, 2 * x) for x, y in zip(inputs, outputs, strict=True))


def test_other_shapes_and_another_precision_run_directly(device, monkeypatch):
    replay, double, x = Replay([(2, 3)]), Doubler(), torch.randn(2, 3, device=device)
    replay(double, [x])
    assert torch.equal(replay(double, [x[:1]])[0], 2 * x[:1])
    flipped = not gpu.uses_tf32(x.dtype, device)
    monkeypatch.setattr(gpu, "uses_tf32", lambda *_: flipped)
    assert torch.equal(replay(double, [x])[0], 2 * x)
    assert double.calls == 4


def test_threads_do_not_see_each_others_inputs(device):
    replay, inputs = Replay([(64,)]), torch.randn(40, 64, device=device)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: replay(Doubler(), [x])[0], inputs))
    assert torch.equal(torch.stack(outputs), 2 * inputs)


@pytest.mark.parametrize("destroyed", [0, 1])
def test_destroying_one_graph_leaves_anothers_cublas_workspace(device, destroyed):
    # A long inner dimension makes cuBLAS split the sum, for which it needs its workspace.
    x = torch.ones(16, 2**14, device=device)
    recordings = [Recording(lambda: x @ x.T) for _ in range(2)]
    recordings.pop(destroyed)._graph.reset()
    torch.cuda.empty_cache()
    x.fill_(2)
    recordings[0]()
    assert (recordings[0].result == 2**16).all()


def test_a_failed_capture_is_reported_once_and_costs_only_speed(monkeypatch):
    simulated_graphs.install(monkeypatch)
    replay = Replay([(1,)])

    def reads_a_value(inputs):
        return [inputs[0] * inputs[0].item()]

    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        squares = [replay(reads_a_value, [torch.tensor([x])])[0].item() for x in (2, 3)]
    assert squares == [4, 9] and len(caught) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("torch", "ellr", "shift", "picker", "fft")),
        ("fft", {"compress_rate": 30, "preserve_energy": 90}),
    ],
    ids=str,
)
def test_steps_never_wait_for_the_device(device, name, options):
    # On the CPU, float64 selects the torch operations that a GPU would run.
    dtype = torch.float64 if device == "cpu" else torch.float32
    spec = replace(CASES["groups"], dtype=dtype, device=device)
    weight, bias, inputs = random_layer(spec)
    for method in accepting(name, spec, options)[0]:
        for tiling in method.tilings(spec, 0.5):
            step = method.build(spec, weight, bias, {**tiling, **options})
            recording = Recording(lambda step=step: step(*inputs))
            inputs[0].normal_()
            recording()
            assert scaled_error(recording.result, step(*inputs)) < 1e-5


def small_region(device):
    weight = torch.randn(4, 4, 3, 3, dtype=torch.float64, device=device)
    conv = Conv((0, 0), "conv", (4, 4, 3, 3), lambda: (weight, None), padding=padded(1))
    return Region(1, (replace(conv, activation=RELU), Pool((1,), "max", (2, 2), (2, 2))), (2,))


def test_a_runner_replays_its_planned_shape(device, monkeypatch):
    replays, replay = [], Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda self: replays.append(replay(self)))
    region = small_region(device)
    plan = RegionPlan(((2, 4, 6, 6),), {1: Choice("shift", "ops")}, Schedule(cuda_graph=True))
    runner = RegionRunner(region, [plan])
    for batch in (2, 3, 2):
        x = torch.randn(batch, 4, 6, 6, dtype=torch.float64, device=device)
        torch.testing.assert_close(runner(x), region.reference(x))
    assert len(replays) == 2


@pytest.mark.parametrize("replay_seconds", [0.5, 2.0])
def test_the_planner_replays_only_where_that_measures_faster(monkeypatch, tmp_path, replay_seconds):
    def timer(calls, **_):
        for call in calls.values():
            call()
        return {
            n: Spread((replay_seconds if c.args[1].cuda_graph else 1,)) for n, c in calls.items()
        }

    simulated_graphs.install(monkeypatch)
    monkeypatch.setenv("CONVSWAP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(in_place, "time_interleaved", timer)
    call = planner.RegionCall(small_region("cpu"), [(1, 4, 6, 6)], torch.float64)
    for _ in ("measured", "recalled"):
        ((plan, *_),) = planner.plan_regions([call], rules=load_rules(None))
        assert plan.schedule.cuda_graph == (replay_seconds < 1)
