"""Whatever eager follows, the optimised module and the torch.compile backend follow too."""

import copy
import os
import pickle
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import convswap
from tests.cases.graphs import (
    Net,
    assert_behaves,
    assert_falls_back,
    assert_same,
    block,
    conv,
    forced,
    image,
)


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), 0.05, fused=True).step()


def through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def through_numpy(model):
    next(model.parameters()).detach().numpy()[...] *= 0.5


def new_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9


def from_vector(model):
    vector_to_parameters(parameters_to_vector(model.parameters()).detach() / 2, model.parameters())


def moving_statistics(model):
    norm = next(each for each in model.modules() if isinstance(each, nn.BatchNorm2d))
    x = torch.linspace(0, 9, 8 * norm.num_features).view(2, -1, 2, 2)
    torch.nn.functional.batch_norm(x, norm.running_mean, norm.running_var, training=True)


UPDATES = [fused_step, through_data, through_numpy, new_data, from_vector, moving_statistics]


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_that_counts_no_write_shows_at_the_next_call(update):
    model = block().eval()
    fast, inputs = forced(model), [image(), image(1, 7, 13)]
    for x in inputs:
        assert_behaves(fast, model, x)
    update(model), update(fast)
    for x in inputs:
        assert_behaves(fast, model, x)


@torch.no_grad()
def test_the_compile_backend_follows_every_update(launches):
    torch.compiler.reset()
    model, x = block().eval(), image()
    compiled = torch.compile(model, backend="convswap", options={"force": "shift"})
    for update in UPDATES:
        compiled(x), update(model), launches.clear()
        assert_same(compiled(x), model(x))
        assert launches


def test_a_pruned_weight_is_sampled_where_it_is_not_zero():
    model = nn.Sequential(conv(bias=False)).eval()
    model[0].weight.data.flatten()[:8] = 0
    fast = forced(model)
    through_data(model), through_data(fast)
    assert_behaves(fast, model, image())


def test_eval_finds_a_write_into_one_value():
    model = block().eval()
    fast = forced(model)
    for each in (model, fast):
        next(each.parameters()).data.flatten()[-6] += 5
    assert_behaves(fast.eval(), model, image())


SCALE, TABLE, OPTIONS, ARRAY = (
    1.0,
    {"scale": 1.0, "epoch": 0},
    SimpleNamespace(scale=1.0),
    np.ones(2),
)


def helper(x):
    return x * TABLE["scale"]


class Reads(nn.Module):
    scale, listed = 1.0, [1.0]

    def __init__(self):
        super().__init__()
        self.body = block()

    def forward(self, x):
        outside = SCALE * OPTIONS.scale * float(ARRAY[1]) * float(os.getenv("READS_SCALE", "1"))
        return helper(self.body(x)) * outside * self.scale * sum(self.listed)


CHANGES = {
    "global": lambda patch: patch.setitem(globals(), "SCALE", 2.0),
    "entry": lambda patch: patch.setitem(TABLE, "scale", 2.0),
    "attribute": lambda patch: patch.setattr(OPTIONS, "scale", 2.0),
    "array": lambda patch: patch.setitem(globals(), "ARRAY", np.full(2, 2.0)),
    "class": lambda patch: patch.setattr(Reads, "scale", 2.0),
    "environment": lambda patch: patch.setenv("READS_SCALE", "2"),
    "function": lambda patch: patch.setitem(globals(), "helper", torch.relu),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_forward_reads_outside_the_model_is_followed(name):
    model = Reads().eval()
    fast = forced(model)
    twins = [fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[name](patch)
        for each in twins:
            with pytest.warns(RuntimeWarning, match="a global, a class attribute"):
                assert_falls_back(each, model, image())
    for each in twins:
        assert_behaves(each, model, image())


def test_writes_into_outside_containers_are_followed_and_other_entries_are_not(monkeypatch):
    model = Reads().eval()
    fast = forced(model)
    monkeypatch.setitem(TABLE, "epoch", 1)
    assert_behaves(fast, model, image())
    for container in (ARRAY, Reads.listed):
        container[-1] = 3.0
        with warnings.catch_warnings(action="ignore"):
            assert_falls_back(fast, model, image())
        container[-1] = 1.0


def gradients(model, x):
    torch.manual_seed(1)
    model.zero_grad()
    nn.Sequential(model, conv())(x).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("traced", [True, False])
def test_the_backbone_gets_gradients_behind_a_fast_forward_pass(traced, launches):
    def forward(m, x):
        return m.second(m.first(x)) if traced or x.any() else None

    model, x = Net(forward, first=block(), second=block()).eval(), image()
    fast = forced(model)
    launches.clear()
    assert_same(gradients(fast, x), gradients(model, x))
    assert len(launches) == (1 if traced else 2)


def test_what_the_model_detaches_gets_no_gradient():
    def forward(m, x):
        with torch.no_grad():
            frozen = m.first(x)
        return frozen, m.second(frozen)

    fast = forced(Net(forward, first=block(), second=block()).eval())
    frozen, trained = fast(image())
    trained.sum().backward()
    assert not frozen.requires_grad
    assert [next(part.parameters()).grad is None for part in fast.children()] == [True, False]


def test_gradients_are_those_of_the_call_although_the_module_has_moved_on():
    model, x = block().eval(), image()
    fast = forced(model)
    for each in (model, fast):
        loss = each(x).square().sum()
        each.train()
        loss.backward()
    assert_same([p.grad for p in fast.parameters()], [p.grad for p in model.parameters()])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hooked_first", [True, False])
@pytest.mark.parametrize("backward_hook", [True, False])
def test_grad_cam_sees_the_same_gradients(hooked_first, backward_hook):
    model, x, seen = nn.Sequential(block(), conv(), conv()).eval(), image(), []

    def keep(module, inputs, output):
        if output.requires_grad:
            output.register_hook(seen.append)

    def hook(each):
        if backward_hook:
            each[1].register_full_backward_hook(lambda m, i, gradients: seen.append(gradients[0]))
        else:
            each[1].register_forward_hook(keep)

    if hooked_first:
        hook(model)
    fast = forced(model)
    if not hooked_first:
        hook(model), hook(list(fast.children()))
    for each in (model, fast):
        each(x).square().sum().backward()
    assert len(seen) == 2
    assert_same(*seen)


class InstallsHooks(nn.Module):
    """As transformers' models do, to collect their hidden states."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.installed = block(), block(), False

    def forward(self, x):
        if not self.installed:
            self.first.register_forward_hook(lambda m, i, output: STATES.held.append(output))
            self.installed = True
        STATES.held = []
        return self.second(self.first(x)), STATES.held


STATES = threading.local()


@pytest.mark.filterwarnings("error")
def test_a_model_that_sets_itself_up_does_so_once():
    model = InstallsHooks().eval()
    fast = forced(model)
    assert not model.installed
    assert len(fast(image())[1]) == 1
    assert_behaves(fast, model, image())


def test_attributes_that_cannot_be_copied_are_shared():
    model = block().eval()
    model.settings, model.guarded = os, SimpleNamespace(lock=threading.Lock(), calls=[])
    fast = forced(model)
    assert_behaves(fast, model, image())
    assert fast.settings is os and fast.guarded.lock is model.guarded.lock
    assert fast.guarded.calls is not model.guarded.calls


class WithDefaults(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = block()

    def forward(self, x, axes=(2, 3), finish=torch.relu, keep=True):
        return finish(self.body(x)).mean(axes, keep)


@pytest.mark.parametrize("given", [{}, {"axes": (2, 3), "finish": torch.relu, "keep": True}])
def test_an_argument_at_its_default_is_the_same_call(given, tmp_path):
    model, x = WithDefaults().eval(), image()
    fast = convswap.optimize(model, {"x": x, **given}, force="shift")
    assert_behaves(fast, model, x)
    assert_behaves(fast, model, x, (2, 3), torch.relu, keep=True)
    convswap.save(fast, tmp_path / "model")
    assert_behaves(convswap.load(tmp_path / "model"), model, x, (2, 3), keep=True)
