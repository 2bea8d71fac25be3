"""The module that `optimize` returns, used as the original would be."""

import copy
import gc
import inspect
import io
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import convswap
from convswap.frontend.module.wrapper import graphs_of
from convswap.support import timer
from tests.cases.graphs import (
    CHANNELS,
    Classifier,
    Net,
    assert_agrees,
    assert_behaves,
    assert_falls_back,
    assert_same,
    block,
    conv,
    forced,
    image,
    no_warnings,
    ran,
    randomised,
)

FAST = ["shift", "shift"]


def test_it_reads_like_the_model(fast, model):
    assert fast.num_classes == 5
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert dict(fast.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert list(nn.Sequential(fast).state_dict()) == list(nn.Sequential(model).state_dict())
    assert "Conv2d" in repr(fast)
    assert not hasattr(fast, "missing")


def test_a_plain_call_is_fast_and_has_gradients_as_the_original_has(fast):
    assert ran(fast, image()) == FAST
    assert fast(image()).requires_grad
    with torch.no_grad():
        assert not fast(image()).requires_grad
    assert not fast.requires_grad_(False)(image()).requires_grad


@pytest.mark.parametrize("traced", [True, False])
def test_a_result_that_is_a_view_can_take_a_trainable_term(traced):
    def forward(m, x):
        return {"features": m.body(x).flatten(1)} if traced or x.any() else None

    fast = forced(Net(forward, body=nn.Sequential(conv(), nn.Flatten(2))).eval())
    results = [fast(image())["features"]] + ([] if traced else [fast.body(image())])
    for y in results:
        term = torch.ones(1, requires_grad=True)
        y += term
        y.sum().backward()
        assert term.grad == y.numel()


def test_python_parts_do_not_turn_gradients_on_for_later_graphs():
    def forward(m, x):
        return m.body(x * m.gain) if x.any() else None

    fast = forced(Net(forward, body=block(), gain=nn.Parameter(torch.ones(1))))
    assert ran(fast, image()) == ["shift"]


def test_an_input_gets_its_gradient(fast, model):
    x = image().requires_grad_()
    ours, theirs = (torch.autograd.grad(m(x).square().sum(), x) for m in (fast, model))
    assert_same(ours, theirs)
    ours, theirs = (torch.func.grad(lambda x, m=m: m(x).sum())(x.detach()) for m in (fast, model))
    assert_same(ours, theirs)


def test_training_works_and_the_new_weights_are_used_afterwards(fast, model):
    x = image()
    for each in (fast, model):
        torch.manual_seed(1)
        each.train()(x).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
        each.eval()
    assert_behaves(fast, model, x)
    assert ran(fast, x) == FAST


def test_one_submodule_in_training_mode(fast):
    fast.dropout.train()
    assert not torch.equal(fast(x := image()), fast(x))
    fast.dropout.eval()
    assert ran(fast, x) == FAST


def load(target, source):
    target.load_state_dict(source.state_dict())


def assign(target, source):
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)


def load_through_a_parent(target, source):
    load(nn.Sequential(target), nn.Sequential(source))


def load_each_child(target, source):
    for ours, theirs in zip(target.children(), source.children(), strict=True):
        load(ours, theirs)


@torch.no_grad()
def write_into_the_state_dict(target, source):
    for name, tensor in target.state_dict().items():
        tensor.copy_(source.state_dict()[name])


@torch.no_grad()
def write_into_the_parameters_and_buffers(target, source):
    for kind in ("parameters", "buffers"):
        for ours, theirs in zip(getattr(target, kind)(), getattr(source, kind)(), strict=True):
            ours.copy_(theirs)


@pytest.mark.parametrize(
    "change",
    [
        write_into_the_parameters_and_buffers,
        load,
        assign,
        load_through_a_parent,
        load_each_child,
        write_into_the_state_dict,
    ],
)
def test_new_weights_take_effect(fast, change):
    for _ in range(2):
        fast(image())
        change(fast, other := randomised(Classifier()))
        assert_behaves(fast, other, image())
        assert ran(fast, image()) == FAST


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "fc", nn.Identity()),
        lambda m: setattr(m, "temperature", 3.0),
        lambda m: m.settings.update(offset=1.0),
        lambda m: setattr(m.stem[1], "eps", 0.5),
        lambda m: m.body.append(nn.Tanh().eval()),
        lambda m: setattr(m.stem[2], "forward", torch.tanh),
        lambda m: m.stem[0].register_forward_hook(lambda module, args, y: -y),
    ],
)
def test_edits_after_optimising_are_never_ignored(fast, model, change):
    fast(image())
    for each in (fast, model):
        change(each)
        each.eval()
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        assert_falls_back(fast, model, image())
    assert_falls_back(copy.deepcopy(fast), model, image())


@pytest.mark.filterwarnings("ignore:convswap")
def test_it_is_fast_again_once_a_hook_is_removed(fast):
    seen = []
    for register in (
        fast.stem.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        fast(image())
        with register(lambda module, args, y: seen.append(type(module))):
            fast(image())
        assert nn.Sequential in seen
        seen.clear()
        assert ran(fast, image()) == FAST


def test_an_optimizer_step_in_eval_mode_takes_effect(fast, model):
    x = image().requires_grad_()
    for each in (fast, model):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        each(x).sum().backward()
        each(image())
        optimizer.step()
    assert_behaves(fast, model, image())
    assert ran(fast, image()) == FAST


def test_the_callers_model_is_independent(fast, model):
    expected = fast(x := image())
    model.stem[0].weight.data.zero_()
    model.fc.weight.data.zero_()
    assert torch.equal(fast(x), expected)


@pytest.mark.filterwarnings("ignore:convswap")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_conversion_to_another_dtype_and_back(fast, model, dtype):
    assert_falls_back(fast.to(dtype), model.to(dtype), image().to(dtype))
    assert_behaves(fast.float().to("cpu"), model.float(), image())
    assert ran(fast, image()) == FAST


@pytest.mark.filterwarnings("ignore:convswap")
def test_moving_to_another_device(fast):
    assert fast.to("meta")(image().to("meta")).device.type == "meta"


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_optimising_in_another_dtype(model, dtype):
    model, x = model.to(dtype), image().to(dtype)
    fast = forced(model, x)
    assert fast.report.parity.passed
    assert len(ran(fast, x)) == 2
    assert_same(fast(x), model(x), 16 * torch.finfo(dtype).eps)


def test_autocast_and_inference_mode(fast, model):
    with torch.autocast("cpu"):
        assert_falls_back(fast, model, image())
    with torch.inference_mode():
        assert_behaves(fast, model, image())
        assert ran(fast, image()) == ran(copy.deepcopy(fast), image()) == FAST


def test_optimising_under_autocast_and_inference_mode():
    with torch.inference_mode(), torch.autocast("cpu"):
        model = randomised(Classifier())
        fast = forced(model)
    assert ran(fast, image()) == FAST
    assert_behaves(fast, model, image())


@pytest.mark.filterwarnings("ignore:convswap")
def test_unbatched_input():
    model = nn.Sequential(conv(), nn.ReLU()).eval()
    assert_falls_back(forced(model), model, image()[0])
    assert_agrees(forced(model, image()[0]), model, image()[0])


@pytest.mark.filterwarnings("ignore:convswap")
@pytest.mark.parametrize(
    "x",
    [torch.randn(2, CHANNELS + 1, 10, 10), image()[0], image().double(), image(2, 0, 0), "text"],
    ids=["channels", "rank", "dtype", "no pixels", "type"],
)
def test_bad_input_raises_as_torch_does(fast, model, x):
    with pytest.raises(Exception) as expected:
        model(x)
    with pytest.raises(expected.type) as actual:
        fast(x)
    assert str(actual.value) == str(expected.value)


def test_a_new_size_times_nothing(fast, model, monkeypatch):
    monkeypatch.setattr(timer, "host_seconds", None)
    with no_warnings():
        assert_behaves(fast, model, image(7, 33, 18))


def live_tensor_bytes():
    gc.collect()
    return sum(t.nbytes for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_sparse)


@pytest.mark.filterwarnings("ignore:convswap")
def test_many_shapes_keep_memory_flat(model):
    fast = forced(model, force="torch")

    def sweep(heights):
        for height in heights:
            for width in range(4, 14):
                fast(image(1, height, width))
        return live_tensor_bytes()

    settled = sweep(range(24, 14, -1))
    assert sweep(range(14, 4, -1)) <= settled


def test_packed_weights_are_freed_without_the_collector(model):
    def runner(fast):
        return weakref.ref(graphs_of(fast)[0].review().program.region_0.runner)

    fast = forced(model)
    gc.disable()
    try:
        replaced = runner(fast)
        load(fast, model)
        assert replaced() is None
        last = runner(fast)
        del fast
        assert last() is None
    finally:
        gc.enable()


def test_threads_share_one_model(fast, model):
    inputs = [image(batch % 3 + 1) for batch in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), [model(x) for x in inputs])


def test_the_thread_count_changes_afterwards(fast, model):
    before = torch.get_num_threads()
    try:
        for count in (1, os.cpu_count() + 3):
            torch.set_num_threads(count)
            assert_behaves(fast, model, image())
    finally:
        torch.set_num_threads(before)


def through_torch_save(fast):
    torch.save(fast, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_copies_are_fast_and_independent(fast, model, duplicate):
    twin, report = duplicate(fast), fast.report
    load(fast, randomised(Classifier()))
    assert_behaves(twin, model, image())
    assert ran(twin, image()) == FAST
    assert twin.report == report and fast.report.weights_changed
    load(twin, other := randomised(Classifier()))
    assert_behaves(twin, other, image())


WORKER = """
import os, pickle, sys, torch
from tests.cases.graphs import assert_same, ran
fast, x, expected = pickle.load(sys.stdin.buffer)
assert_same(fast(x), expected)
assert ran(fast, x) == ["shift", "shift"]
if hasattr(os, "fork"):
    if os.fork() == 0:
        os._exit(int(not torch.allclose(fast(x), expected, atol=1e-4)))
    assert os.wait()[1] == 0
"""


def test_a_new_process_unpickles_calls_forks_and_calls_again(fast, model):
    payload = pickle.dumps((fast, x := image(), model(x).detach()))
    command = [sys.executable, "-c", WORKER]
    subprocess.run(command, input=payload, cwd=Path(__file__).parents[2], check=True, timeout=900)


def test_exporters_see_the_original(fast, model):
    x = image()
    assert_same(torch.export.export(fast, (x,)).module()(x), model(x))
    assert_same(torch.compile(fast, backend="eager")(x), model(x))


def test_optimising_twice(fast, model):
    again = forced(fast, force="ellr")
    assert ran(again, image()) == ["ellr", "ellr"]
    assert_behaves(again, model, image())
    assert ran(forced(nn.Sequential(fast), force="ellr"), image()) == ["ellr", "ellr"]
    assert ran(fast, image()) == FAST


def test_a_loaded_model_can_be_exported(fast, model, tmp_path):
    convswap.save(fast, path := tmp_path / "model.safetensors")
    loaded, x = convswap.load(path), image()
    assert_same(torch.export.export(loaded, (x,)).module()(x), model(x))
    assert_behaves(loaded, model, x)


def test_only_the_fast_path_counts_as_behaving(model):
    with pytest.raises(AssertionError, match="the original computation ran"):
        assert_behaves(copy.deepcopy(model), model, image())
