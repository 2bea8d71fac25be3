"""Every registered operator's examples against its reference, with no list of them here."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from convswap.backends.base import Timer
from convswap.backends.cpu.backend import CpuBackend, cpu_backend
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.backends.cpu.kernels.operators.elementwise import elementwise
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops import operators
from convswap.ir.ops.elementwise import Combine
from convswap.ir.plan import RegionPlan
from convswap.ir.region import Region
from convswap.runtime.runner import RegionRunner
from convswap.support.comparing import scaled_error
from convswap.tuning.planner import RegionCall, plan_regions
from convswap.tuning.rules import load_rules
from convswap.tuning.trials import choose_kernels
from tests.cases.operations import check_kernels
from tests.cases.regions import conv, plan_with

WITH_EXAMPLES = [each for each in operators() if each.examples()]
every_operator = pytest.mark.parametrize("operator", WITH_EXAMPLES, ids=lambda each: each.__name__)


@every_operator
@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (8, 16), (4, 32)])
@pytest.mark.optimised
def test_kernels(operator, lanes, registers):
    check_kernels(operator, lanes, registers)


@every_operator
def test_after_convolutions_in_one_native_call(operator, launches):
    for operation, shapes in operator.examples():
        count = max(operation.inputs) + 1
        shapes = [
            shapes[operation.inputs.index(i)] if len(shapes) > count else shapes[i]
            for i in range(count)
        ]
        convs = [conv((i,), shape[1], shape[1], zeros=0) for i, shape in enumerate(shapes)]
        last = replace(operation, inputs=tuple(count + i for i in operation.inputs))
        region = Region(count, (*convs, last), (2 * count,))
        plan = RegionPlan(tuple(shapes), plan_with(region, shapes[0], "shift").choices)
        inputs = [torch.randn(shape) for shape in shapes]
        launches.clear()
        (actual,) = RegionRunner(region, [plan])(*inputs)
        assert scaled_error(actual, region.reference(*inputs)[0]) < 1e-5
        assert len(launches) == 1


def adding(_, b):
    return elementwise(b, lambda x, y: x + y)


def test_the_fastest_right_kernel_of_an_operator_is_chosen(monkeypatch, launches):
    def multiplying(_, b):
        return elementwise(b, lambda x, y: x * y)

    generate = {"wrong": adding, "slow": multiplying, "fast": multiplying}
    kernels = [OperatorKernel(Combine, each, name=name) for name, each in generate.items()]
    monkeypatch.setattr(cpu_backend(), "generators", kernels)
    seconds = iter([2.0, 1.0, 9.0])
    monkeypatch.setattr(CpuBackend, "timer", lambda *_: Timer(partial(float, next(seconds)), []))
    region = Region(1, (conv((0,), 8, 8), Combine((0, 1), "mul")), (2,))
    with pytest.warns(RuntimeWarning, match="a Combine"):
        names, _ = choose_kernels(cpu_backend(), Dataflow.of(region, region.shapes([(1, 8, 5, 5)])))
    assert names == {2: "fast"}


def test_a_wrong_kernel_sends_only_its_own_operation_to_torch(monkeypatch, launches):
    monkeypatch.setattr(cpu_backend(), "generators", [OperatorKernel(Combine, adding)])
    operations = (conv((0,), 8, 8), Combine((0, 1), "mul"), conv((2,), 8, 8))
    region, x = Region(1, operations, (3,)), torch.randn(1, 8, 6, 6)
    with pytest.warns(RuntimeWarning, match="runs a Combine in PyTorch"):
        ((plan, *_),) = plan_regions(
            [RegionCall(region, [x.shape])], rules=load_rules(), force="shift"
        )
    launches.clear()
    assert scaled_error(RegionRunner(region, [plan])(x)[0], region.reference(x)[0]) < 1e-5
    assert (plan.kernels, len(launches)) == ({2: "torch"}, 2)
