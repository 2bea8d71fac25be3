"""What is traced, what stays Python, and that a trace never bakes in one call's answer."""

import collections
import dataclasses
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import graphs_of
from tests.cases.graphs import (
    CHANNELS,
    Net,
    assert_behaves,
    assert_falls_back,
    assert_same,
    block,
    forced,
    image,
    no_warnings,
    ran,
    randomised,
    skipped,
)


def paths(fast):
    return [graph.trace.path for graph in graphs_of(fast)]


def test_an_attached_mask_counts_as_sparsity_and_follows_new_weights():
    model = randomised(block())
    prune.l1_unstructured(model[0], "weight", 0.75)
    fast = forced(model, force="ellr")
    assert paths(fast) == [""]
    assert fast.report.layers[0].sparsity == 0.75
    model[0].weight_orig.data.normal_()
    fast.load_state_dict(model.state_dict())
    assert_behaves(fast, model, image())
    assert ran(fast, image()) == ["ellr"]


def test_the_branch_that_the_example_did_not_take():
    model = Net(lambda m, x: m.a(x) if x.mean() > -5 else m.b(x), a=block(), b=block())
    fast = forced(randomised(model))
    assert paths(fast) == ["a"]
    assert "depends on a tensor" in skipped(fast)["Net"]
    assert skipped(fast)["b.0"] == "the example does not call it"
    assert_behaves(fast, model, image())
    assert_falls_back(fast, model, image() - 10)


SIZE_ARITHMETIC = {
    "view": lambda y: y.view(y.shape[0], 2, y.shape[1] // 2, -1).transpose(1, 2),
    "resize": lambda y: F.interpolate(y, size=[2 * side for side in y.shape[-2:]]),
    "scale": lambda y: y * (0.5 * y.size(2)) ** -0.5 + 1 / y.numel(),
    "crop": lambda y: y[..., : math.ceil(y.size(-1) / 3)],
    "factory": lambda y: y + torch.arange(y.shape[-1]) + torch.ones(y.shape[0], 1, 1, 1),
    "returned": lambda y: (y, y.shape[2:], y.size(0)),
    "types": lambda y: y if isinstance(y, torch.Tensor) and isinstance(y.size(0), int) else None,
    "chunks": lambda y: y.chunk(2, 1)[1] * y.max(1, keepdim=True).values,
    "channels": lambda y: y * 2 if y.shape[1] == CHANNELS else y,
}


@pytest.mark.parametrize("name", SIZE_ARITHMETIC)
def test_sizes_stay_symbolic(name):
    model = randomised(Net(lambda m, x: SIZE_ARITHMETIC[name](m.body(x)), body=block()))
    fast = forced(model)
    assert general_paths(fast) == [""]
    with no_warnings():
        assert_behaves(fast, model, image(3, 13, 7))


def general_paths(fast):
    return [graph.trace.path for graph in graphs_of(fast) if not graph.trace.sizes]


def swallowing(y):
    try:
        return y * int(y.shape[2])
    except BaseException:
        return y


def unless_too_small(y):
    try:
        return F.avg_pool2d(y, 12)
    except RuntimeError:
        return y


PYTHON_ON_VALUES = {
    "branch on size": lambda y: y * 2 if y.shape[2] > y.shape[3] else y,
    "loop over batch": lambda y: sum(y[i] for i in range(y.shape[0])),
    "len": lambda y: y / len(y),
    "sqrt": lambda y: y / math.sqrt(y.shape[2]),
    "text": lambda y: y * len(f"{y.shape[3]}"),
    "item": lambda y: y / y.max().item(),
    "numpy": lambda y: torch.from_numpy(y.detach().numpy() * 2),
    "tolist": lambda y: y * y.flatten().tolist()[-1],
    "squeeze": lambda y: y * y[1:].squeeze().dim(),
    "bare except": swallowing,
    "caught error": unless_too_small,
    "script": lambda y: (torch.jit.trace(lambda t: t.mul_(2), y.detach().clone())(y), y)[1],
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("name", PYTHON_ON_VALUES)
def test_python_that_looks_at_values_is_kept(name):
    model = randomised(Net(lambda m, x: PYTHON_ON_VALUES[name](m.body(x)), body=block()))
    fast = forced(model)
    assert general_paths(fast) == ["body"]
    assert_behaves(fast, model, x := image(3, 13, 12))
    assert ran(fast, x) == ["shift"]


def test_a_size_that_torch_reads_unseen_is_named_in_a_whole_sentence():
    model = Net(lambda m, x: m.body(x) * torch.Tensor([x.shape[2]]), body=block()).eval()
    (reason,) = capture(model, example_for(model, image())).why_not_whole()
    assert reason.startswith("its forward stays Python, since it uses a tensor's size")


def test_a_guard_that_fails_runs_the_original():
    model = randomised(Net(lambda m, x: torch.stack(m.body(x).split(5, 2)).sum(0), body=block()))
    fast = forced(model)
    with pytest.warns(RuntimeWarning, match="was 2 is now 3"):
        assert_falls_back(fast, model, image(2, 15, 10))


def counting(m, x):
    m.calls += 1
    return m.body(x) * m.calls


def accumulating(m, x):
    return m.body(x) + m.total.add_(1)


def remembering(m, x):
    m.history.append(m.body(x))
    return sum(m.history)


@pytest.mark.parametrize("forward", [counting, accumulating, remembering])
def test_state_evolves_as_in_the_original_and_from_the_same_start(forward):
    model = randomised(Net(forward, body=block(), calls=0, history=[]))
    model.register_buffer("total", torch.zeros(1))
    fast = forced(model)
    assert (model.calls, model.history, model.total.item()) == (0, [], 0)
    assert paths(fast) == ["body"]
    for _ in range(3):
        assert_behaves(fast, model, image())


CALLS = 0


def test_side_effects_outside_the_model_go_on():
    features, sizes = [], []

    def keeping(m, x):
        features.append(m.body(x))
        return x + 1

    class Logging(Net):
        def forward(self, x):
            sizes.append(1)
            return self.body(x)

    class Counting(Net):
        def forward(self, x):
            global CALLS
            CALLS += 1
            return self.body(x)

    for model, count in (
        (Net(keeping, body=block()), lambda: len(features)),
        (Logging(None, body=block()), lambda: len(sizes)),
        (Counting(None, body=block()), lambda: CALLS),
    ):
        fast = forced(model)
        before = count()
        fast(image())
        assert count() == before + 1


@pytest.mark.parametrize(
    "noise", [random.random, np.random.rand, lambda: torch.rand(()), random.Random(0).random]
)
def test_randomness_stays_random(noise):
    fast = forced(Net(lambda m, x: m.body(x) + noise(), body=block()))
    assert not torch.equal(fast(x := image()), fast(x))
    assert ran(fast, x) == ["shift"]


def test_a_setting_that_the_parent_changes_is_not_baked_into_the_child():
    def forward(m, x):
        m.child.gain = x.max().item()
        return m.child(x)

    child = Net(lambda m, x: m.body(x) * m.gain, body=block(), gain=1.0)
    model = randomised(Net(forward, child=child))
    fast = forced(model)
    assert paths(fast) == ["child.body"]
    for x in (image(), image().clamp(max=1)):
        assert_behaves(fast, model, x)


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = block()

    def forward(self, pixels, mask=None, *, gain=1):
        y = self.body(pixels) * gain
        return y if mask is None else y * mask


def test_any_spelling_of_the_example_call_is_fast():
    model = randomised(Optional())
    fast = forced(model, {"pixels": image(), "gain": 2})
    x = image()
    for args, kwargs in (((x,), {}), ((x, None), {}), ((), {"mask": None, "pixels": x})):
        assert_behaves(fast, model, *args, gain=2, **kwargs)
        assert ran(fast, *args, gain=2, **kwargs) == ["shift"]


def test_other_arguments_run_the_original_and_warn_once():
    model = randomised(Optional())
    fast = forced(model)
    with pytest.warns(RuntimeWarning, match="arguments differ") as caught:
        assert_falls_back(fast, model, image(), image())
        assert_falls_back(fast, model, image(), gain=3)
    assert len(caught) == 1
    with pytest.raises(TypeError):
        fast(image(), pixels=image())


def test_one_tensor_given_twice_is_two_arguments():
    model = randomised(Net(lambda m, x, y: m.body(x) - y, body=block()))
    fast = forced(model, (x := image(), x))
    assert_behaves(fast, model, image(), image())


Pair = collections.namedtuple("Pair", "logits extra")


@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    extra: object = None

    def __post_init__(self):
        object.__setattr__(self, "logits", self.logits * 2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (y, [y + 1, None], "label"),
        lambda y: collections.OrderedDict(out=y, aux={"n": 3}),
        lambda y: Pair(y, y.mean()),
        lambda y: Output(y, (y,)),
    ],
)
def test_outputs_keep_their_structure(wrap):
    model = randomised(Net(lambda m, x: wrap(m.body(x)), body=block()))
    fast = forced(model)
    assert paths(fast) == [""]
    assert_behaves(fast, model, image(3))


def test_hooks_fire_with_the_same_values():
    class Recorder:
        def __init__(self):
            self.seen = []

        def note(self, module, args, output):
            self.seen.append(output.clone())

    model, recorder = randomised(nn.Sequential(block(), block())), Recorder()
    model[0][0].register_forward_hook(recorder.note)
    fast = forced(model)
    assert paths(fast) == ["0.0", "1"]
    recorder.seen.clear()
    fast(x := image())
    model(x)
    assert_same(*recorder.seen)


def test_a_hook_that_writes_into_its_model_writes_into_the_copy():
    class Extractor(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.features = block(), {}
            self.body[1].register_forward_hook(lambda m, a, y: self.features.update(norm=y))

        def forward(self, x):
            self.body(x)
            return self.features["norm"]

    model = randomised(Extractor())
    fast = forced(model)
    assert not model.features
    assert_behaves(fast, model, image())


def test_a_module_called_at_several_sizes_has_a_row_and_a_plan_for_each():
    def forward(m, x):
        return [m.head(x[..., :side]) for side in (10, 6)] if x.any() else None

    fast = forced(randomised(Net(forward, head=block())))
    assert [row.input_shape[3] for row in fast.report.layers] == [10, 6]
    assert [len(sizes) for sizes in graphs_of(fast)[0].plans] == [2]


def test_convolutions_that_are_left_have_rows_and_reasons():
    def forward(m, x):
        y = m.up(m.body(x))
        return F.conv2d(y, y[:1, :, :3, :3])

    up, volume = nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, 2), nn.ConvTranspose3d(1, 1, 1)
    model = randomised(Net(forward, body=block(), up=up, volume=volume))
    fast = forced(model)
    assert [(row.name, row.implementation) for row in fast.report.layers] == [
        ("body.0", "shift"),
        ("up", "shift"),
        ("Net", "torch"),
    ]
    assert skipped(fast)["Net"] == "its weights depend on the input"
    assert "transposed" in skipped(fast)["volume"]
    assert_behaves(fast, model, image(3))


def test_capture_is_deterministic_and_leaves_no_trace():
    model = randomised(Net(lambda m, x: m.body(x).flatten(x.dim() - 2), body=block()))
    example = example_for(model, image())
    assert capture(model, example) == capture(model, example)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("python", [False, True])
def test_a_forward_that_turns_gradients_off_itself(mode, python):
    @mode()
    def forward(m, x):
        x = x + 1
        return m.body(x).mul_(2) if not python or x.any() else None

    model = randomised(Net(forward, body=block()))
    fast = forced(model)
    assert paths(fast) == ["body" if python else ""]
    assert_behaves(fast, model, image(3))
