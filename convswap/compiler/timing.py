"""Times whole models against eager and folded PyTorch, as a user's own loop would."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from convswap.backends.torch.library import breaks_channels_last
from convswap.frontend.capture.inputs import Example, example_for
from convswap.frontend.capture.state import trial
from convswap.frontend.capture.trace import Trace, attribute
from convswap.frontend.capture.tracer import capture
from convswap.frontend.fusion.fuser import Fusion, graph_module
from convswap.frontend.fusion.patterns import arguments
from convswap.frontend.module.forward import Graph
from convswap.frontend.module.wrapper import assemble, plain_copy
from convswap.ir.ops.conv import CONV_ARGUMENTS, Conv
from convswap.ir.spec import Shape, shape_of
from convswap.report.data import Timing
from convswap.support.threads import seconds_kept_waiting
from convswap.support.timer import Spread, time_interleaved

_ROUNDS, _SECONDS, _ENOUGH_ROUNDS = 5, 1.0, 40
# Fewer do where every round shows this much of a gain or loss, and the rounds agree.
_DECISIVE = 1.25
_FEW_ROUNDS, _FEW_SECONDS = 3, 0.4
# A round this long has averaged out much by itself, and two of them are few enough.
_LONG_ROUND = 2.0
_MOST_REPEATS, _LONG_TURN = 8, 0.3
# A call longer than this refills the caches many times over, so how it finds them does not matter.
_CACHES_MATTER_BELOW = 0.05

ShareDone = Callable[[float], object]


class _Turns:
    """Each turn is a short loop of one model, and all turns last about as long.

    With single calls, a stall would more often hit the slower model, and the median would drop it
    from the faster one's times, though a real loop pays for it.
    """

    def __init__(self, models: Mapping[str, nn.Module], example: Example, warm: bool) -> None:
        inputs = example.copy()
        calls = {n: partial(m, *inputs.args, **inputs.kwargs) for n, m in models.items()}
        self._time = partial(time_interleaved, calls, clock=example.backend.seconds)
        first = self._time(max_rounds=1, warm=warm)
        seconds = {name: spread.median for name, spread in first.items()}
        turn = min(max(seconds.values()), _LONG_TURN)
        self._lead_in = int(turn < _CACHES_MATTER_BELOW)
        self._repeats = {n: min(round(turn / s), _MOST_REPEATS) or 1 for n, s in seconds.items()}
        self.long = sum(seconds.values()) > _LONG_ROUND
        counts = warm and not self._lead_in
        self.times = first if counts else dict.fromkeys(first, Spread(()))
        self._spent = sum(seconds.values()) if counts else 0.0

    def until(self, rounds: int, budget: float, progress: ShareDone | None) -> dict[str, Spread]:
        """All the times, once there are `rounds` of each and `budget` seconds are spent."""
        done, start = len(next(iter(self.times.values())).samples), time.perf_counter()
        most = max(rounds, _ENOUGH_ROUNDS)
        if done < rounds or (self._spent < budget and done < most):
            more = self._time(
                budget=max(budget - self._spent, 0),
                min_rounds=max(rounds - done, 1),
                max_rounds=most - done,
                lead_in=self._lead_in,
                repeats=self._repeats,
                warm=True,
                progress=progress,
            )
            self.times = {n: Spread(s.samples + more[n].samples) for n, s in self.times.items()}
            self._spent += time.perf_counter() - start
        return self.times


@contextlib.contextmanager
def _in_turns(models: Mapping[str, nn.Module], example: Example, warm: bool) -> Iterator[_Turns]:
    with example.backend.activated(), contextlib.ExitStack() as stack:
        for model in models.values():
            stack.enter_context(trial(model))
        yield _Turns(models, example, warm)


def time_models(
    models: Mapping[str, nn.Module],
    example: Example,
    progress: ShareDone | None = None,
    budget: float = _SECONDS,
    rounds: int = _ROUNDS,
) -> dict[str, Spread]:
    with _in_turns(models, example, warm=False) as turns:
        return turns.until(rounds, budget, progress)


def time_against_baselines(
    fast: nn.Module,
    eager: nn.Module,
    folded: nn.Module | None,
    example: Example,
    progress: ShareDone | None = None,
    rounds: int | None = None,
) -> Timing:
    """Each model has already run on `example`. Without `rounds`, as many as the result needs."""
    models = {"eager": eager, "fast": fast} | ({} if folded is None else {"folded": folded})
    start, waited = time.perf_counter(), seconds_kept_waiting()

    def timing_after(count: int, budget: float) -> Timing:
        times = turns.until(count, budget, progress)
        timing = Timing.of(example.batch, times["eager"], times["fast"], times.get("folded"))
        # Steady competition for the processors slows the models unequally, yet leaves no spread.
        waiting = (seconds_kept_waiting() - waited) / (time.perf_counter() - start)
        return replace(timing, waiting=waiting)

    with _in_turns(models, example, warm=not example.backend.asynchronous) as turns:
        if rounds is None:
            timing = timing_after(_FEW_ROUNDS - turns.long, _FEW_SECONDS)
            gains = turns.times["fast"].speedup_over(turns.times["eager"]).samples
            if min(gains) >= _DECISIVE or max(gains) * _DECISIVE <= 1:
                if not timing.noisy:
                    return timing
                rounds = _FEW_ROUNDS if turns.long else None
        return timing_after(rounds or _ROUNDS, _SECONDS)


# Smaller differences are within what two timings of one model differ by.
NOISE = 1.02
_GROWTH = 4  # of the rounds, which halves the margin
_MOST_ROUNDS = 400
_MOST_EAGER_SECONDS = 15.0


def measurably_faster(timings: Sequence[Timing]) -> bool:
    """At one size at least, and slower at none."""
    faster = any(t.speedup.median >= max(NOISE, 1 + _margin(t)) for t in timings)
    return faster and all(t.speedup.median * NOISE >= 1 for t in timings)


def settled(timing: Timing, measure: Callable[[int], Timing]) -> Timing:
    """Measure over more rounds until noise cannot change the verdict, or that takes too long."""
    most = min(_MOST_ROUNDS, int(_MOST_EAGER_SECONDS / timing.eager.median))
    while _is_close(timing) and 2 * timing.rounds <= most:
        timing = measure(min(_GROWTH * timing.rounds, most))
    return timing


def _is_close(timing: Timing) -> bool:
    return any(abs(timing.speedup.median - bar) < _margin(timing) for bar in (NOISE, 1 / NOISE))


def _margin(timing: Timing) -> float:
    """Half of the median speedup's 95% confidence interval: the notch of a box plot."""
    return 1.58 * (timing.speedup.high - timing.speedup.low) / math.sqrt(timing.rounds)


# The folded baseline is PyTorch as a careful user runs it: BatchNorm folded, in channels_last.


class _FoldedGraph(Graph):
    """The traced graph with folded constants. It does not watch for changes to the model."""

    def review(self, *, thoroughly: bool = False) -> Any:
        return self._review or super().review()

    def _build(self, uncalibrated: frozenset[str]) -> fx.GraphModule:
        fusion = Fusion(self.trace, self.module, epilogues=False)
        graph = fusion.graph
        held: dict[str, Tensor] = {}
        for fused in fusion.operations:
            if isinstance(fused.operation, Conv) and fused.operation.convolves:
                _fold(graph, fused.nodes, fused.operation, held)
        for node in reversed(graph.nodes):
            if node in fusion.flow.constants and not node.users:
                graph.erase_node(node)
            elif node.op == "get_attr" and node.target not in held:
                held[node.name] = attribute(self.module, str(node.target))
                node.target = node.name
            elif node.op == "call_method" and node.target == "view" and _takes_sizes(node):
                node.target = "reshape"
        return graph_module(held, graph)


def _takes_sizes(view: fx.Node) -> bool:
    return not view.kwargs and not isinstance(view.args[1], torch.dtype)


def _fold(graph: fx.Graph, nodes: list[fx.Node], conv: Conv, held: dict[str, Tensor]) -> None:
    first = nodes[0]
    given = arguments(first, **CONV_ARGUMENTS)
    assert given is not None
    weight, bias = conv.weights()
    with graph.inserting_before(first):
        for name, tensor in (
            ("weight", weight.to(memory_format=torch.channels_last)),
            ("bias", bias),
        ):
            if tensor is not None:
                held[f"{first.name}_{name}"] = tensor
                given[name] = graph.get_attr(f"{first.name}_{name}")
        risky = weight.element_size() == 2
        function = _avoiding_onednn_faults(conv) if risky else F.conv2d
        folded = graph.call_function(function, (first.args[0], *given.values()))
    nodes[-1].replace_all_uses_with(folded)
    for node in reversed(nodes):
        graph.erase_node(node)


def _avoiding_onednn_faults(conv: Conv) -> Callable[..., Tensor]:
    @functools.cache
    def unsafe(shape: Shape, dtype: torch.dtype, device: torch.device) -> bool:
        return breaks_channels_last(conv.spec(shape, dtype, device.type))

    def conv2d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        if unsafe(shape_of(x), x.dtype, x.device):
            x, weight = (t.clone(memory_format=torch.contiguous_format) for t in (x, weight))
        return F.conv2d(x, weight, *rest)

    return conv2d


def folded_baseline(model: nn.Module, example_inputs: Any = None) -> nn.Module:
    """A copy of `model` for timing against. It takes inputs in any layout."""
    model = plain_copy(model, share_parameters=True)
    example = example_for(model, example_inputs)
    baseline = fold(model, capture(model, example).traces, [example])
    return model if baseline is None else baseline


def fold(
    model: nn.Module, traces: Sequence[Trace], examples: Sequence[Example]
) -> nn.Module | None:
    """None if the Python parts of the model cannot take channels_last tensors."""
    twin = plain_copy(model, share_parameters=True)
    baseline = assemble(twin, traces, [[[]] for _ in traces], examples[0], kind=_FoldedGraph)
    try:
        with trial(twin):
            for example in examples:
                example.run(baseline)
    except RuntimeError:
        return None
    return baseline
