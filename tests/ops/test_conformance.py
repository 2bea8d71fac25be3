"""Every registered operator's examples against its reference, with no list of them here."""

from dataclasses import replace

import pytest
import torch

from convswap.codegen.target import host_target
from convswap.ir.plan import RegionPlan
from convswap.ops.combine import Combine
from convswap.ops.region import Region
from convswap.ops.registry import operators
from convswap.runtime.runner import RegionRunner
from convswap.runtime.steps import NativeStep
from convswap.runtime.verification import operation_error, sample_maps
from convswap.support.tolerance import scaled_error
from convswap.tuning.planner import RegionCall, plan_regions
from convswap.tuning.rules.ruleset import load_rules
from tests.cases.operations import typed_examples
from tests.cases.regions import conv, plan_with

WITH_EXAMPLES = [each for each in operators() if each.examples()]
every_operator = pytest.mark.parametrize("operator", WITH_EXAMPLES, ids=lambda each: each.__name__)


@every_operator
@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (8, 16), (4, 32)])
def test_kernels(operator, lanes, registers):
    target = replace(host_target(), lanes=lanes, registers=registers)
    for operation, batch, inputs, output in typed_examples(operator):
        step = NativeStep(operation.kernel(inputs, output, target))
        error = operation_error(operation, step, sample_maps(inputs, batch))
        assert error < 1e-5, (operation, inputs, output)


@every_operator
def test_after_convolutions_in_one_native_call(operator, launches):
    for operation, shapes in operator.examples():
        count = max(operation.inputs) + 1
        shapes = [
            shapes[operation.inputs.index(i)] if len(shapes) > count else shapes[i]
            for i in range(count)
        ]
        convs = [conv((i,), shape[1], shape[1]) for i, shape in enumerate(shapes)]
        last = replace(operation, inputs=tuple(count + i for i in operation.inputs))
        region = Region(count, (*convs, last), (2 * count,))
        plan = RegionPlan(tuple(shapes), plan_with(region, shapes[0], "shift").choices)
        inputs = [torch.randn(shape) for shape in shapes]
        launches.clear()
        (actual,) = RegionRunner(region, [plan])(*inputs)
        assert scaled_error(actual, region.reference(*inputs)[0]) < 1e-5
        assert len(launches) == 1


def test_a_wrong_kernel_sends_only_its_own_operation_to_torch(monkeypatch, launches):
    right = Combine.kernel
    monkeypatch.setattr(Combine, "kernel", lambda op, *at: right(replace(op, kind="add"), *at))
    operations = (conv((0,), 8, 8), Combine((0, 1), "mul"), conv((2,), 8, 8))
    region, x = Region(1, operations, (3,)), torch.randn(1, 8, 6, 6)
    with pytest.warns(RuntimeWarning, match="runs a Combine in PyTorch"):
        ((plan, *_),) = plan_regions(
            [RegionCall(region, [x.shape])], rules=load_rules(), force="shift"
        )
    launches.clear()
    assert scaled_error(RegionRunner(region, [plan])(x)[0], region.reference(x)[0]) < 1e-5
    assert (plan.in_torch, len(launches)) == ({2}, 2)
