"""torch.compile(model, backend="convswap")."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from convswap import compile_backend
from convswap.frontend.module.wrapper import noting_runs


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        y = self.norm(self.conv(x)).relu()
        return {"flat": y.reshape(x.size(0), -1), "sum": x.sum()}


def compiled(model, **settings):
    return torch.compile(model, backend="convswap", options={"force": "shift"}, **settings)


def check(fast, model, x, runs_kernels=True):
    with noting_runs() as runs:
        result = fast(x)
    ran = [name for r in runs[-1:] for name in r.node.runner.implementations(*r.shapes).values()]
    assert ran == (["shift"] if runs_kernels else [])
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)


X = torch.randn(2, 3, 8, 8)


@torch.no_grad()
def test_changed_weights_are_noticed():
    model = Net().eval()
    fast = compiled(model)
    check(fast, model, X)
    changes = [
        lambda: model.conv.weight.mul_(-2),
        lambda: model.norm.running_mean.add_(1),
        lambda: model.load_state_dict(Net().state_dict()),
        lambda: setattr(model.conv.weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: setattr(model.conv, "bias", nn.Parameter(torch.randn(8))),
        lambda: setattr(model.norm, "running_var", torch.rand(8) + 1),
    ]
    for change in changes:
        before = model(X)["flat"]
        change()
        assert not torch.allclose(model(X)["flat"], before)
        check(fast, model, X)


@torch.no_grad()
def test_instances_of_one_class_keep_their_own_weights_and_are_freed(monkeypatch):
    made, compilation = [], compile_backend.Compilation

    def noted(*arguments):
        result = compilation(*arguments)
        made.append(weakref.ref(result.fast))
        return result

    monkeypatch.setattr(compile_backend, "Compilation", noted)
    models = [Net().eval(), Net().eval()]
    for model in models * 2:
        check(compiled(model), model, X)
    assert len(made) == 2
    del model, models[1]
    gc.collect()
    assert made[1]() is None


@pytest.mark.parametrize("dynamic", [None, True])
def test_other_batch_sizes_stay_on_the_kernels(dynamic):
    model = Net().eval()
    fast = compiled(model, dynamic=dynamic)
    with torch.inference_mode():
        for batch in (2, 4, 5):
            check(fast, model, torch.randn(batch, 3, 8, 8))


def test_with_gradients_on_it_is_fast_and_they_reach_the_model():
    model = Net().eval()
    twin, fast = copy.deepcopy(model), compiled(model)
    check(fast, model, X)
    assert not fast(X)["sum"].requires_grad
    for _ in range(2):
        for each in (fast, twin):
            each(X)["flat"].square().mean().backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("finish", "shares_memory"),
    [
        (lambda y: [y], False),
        (lambda y: [y.flatten(1), y.mean()], False),
        (lambda y: [y, y[:, :2]], True),
    ],
    ids=["plain", "a view", "overlapping"],
)
def test_outputs_can_be_written_to_with_gradients_on(finish, shares_memory, frozen):
    class Finished(nn.Conv2d):
        def forward(self, x):
            return finish(super().forward(x))

    model, results = Finished(3, 4, 3).eval().requires_grad_(not frozen), []
    for each in (model, compiled(model)):
        gain = torch.tensor(3.0, requires_grad=True)
        with noting_runs() as runs:
            outputs = each(X)
        outputs[0] /= 2
        outputs[0] += gain
        loss = sum(y.square().sum() for y in outputs[: 1 if frozen else None])
        results.append([outputs, torch.autograd.grad(loss, gain if frozen else model.weight)])
    assert bool(runs) == (frozen or not shares_memory)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_training_updates_statistics_once_a_call():
    model = Net()
    twin = copy.deepcopy(model)
    check(compiled(model), twin, X, runs_kernels=False)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@torch.no_grad()
def test_random_graphs_draw_the_same_numbers_as_eager():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout())
    results = []
    for each in (compiled(model), model):
        torch.manual_seed(1)
        results.append(each(X))
    assert torch.equal(*results)


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="unknown option 'forc'"):
        torch.compile(Net().eval(), backend="convswap", options={"forc": "fft"})(X)
