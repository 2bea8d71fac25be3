"""Models that become one region only at a known size."""

import math
import runpy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import Normalize, Resize

import convswap
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.module.wrapper import noting_runs
from convswap.frontend.sizes import trace_sizes
from convswap.ir.ops.products import Attention
from convswap.runtime.runner import building_at_once
from convswap.support.errors import InputError
from tests.cases.graphs import assert_same, no_warnings


class Net(nn.Module):
    """`tail(self, maps)` after a convolution, and `head(self, x)` before it."""

    def __init__(self, tail, head=lambda _, x: x):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.qkv, self.norm = (
            nn.Conv2d(3, 16, 3, padding=1),
            nn.Linear(16, 48),
            nn.LayerNorm(16),
        )
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.token, self.bias = (
            nn.Parameter(torch.randn(1, 1, 16)),
            nn.Parameter(torch.randn(2, 16, 16)),
        )
        self.tail, self.head = tail, head
        self.eval()

    def forward(self, x):
        return self.tail(self, self.conv(self.head(self, x)))


def tokens(maps):
    return maps.flatten(2).transpose(1, 2)


def heads(net, x):
    return net.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind(0)


def written_out(net, maps):
    q, k, v = heads(net, tokens(maps))
    return (q @ k.transpose(-1, -2) / math.sqrt(8)).softmax(-1) @ v


def by_einsum(net, maps):
    q, k, v = heads(net, tokens(maps))
    weights = torch.einsum("bhqd,bhkd->bhqk", q, k).mul(0.3).softmax(dim=-1)
    return torch.einsum("bhqk,bhkd->bqhd", weights, v)


def shifted_windows(net, maps):
    batch, _, height, width = maps.shape
    rolled = net.norm(maps.permute(0, 2, 3, 1)).roll((2, 2), (1, 2))
    windows = rolled.view(batch, height // 4, 4, width // 4, 4, 16).transpose(2, 3)
    mixed = F.scaled_dot_product_attention(*heads(net, windows.reshape(-1, 16, 16)), net.bias)
    return (
        mixed.transpose(1, 2).reshape(windows.shape).transpose(2, 3).reshape(rolled.shape) + rolled
    )


def with_class_token(net, maps):
    x = torch.cat([net.token.expand(maps.shape[0], -1, -1), tokens(maps)], 1)
    return net.attention(x, x, x)[0][:, 0]


def causal(net, maps):
    return F.scaled_dot_product_attention(*heads(net, tokens(maps)), is_causal=True)


def best_boxes(net, maps):
    scores, labels = tokens(maps)[..., 4:].max(-1)
    best, places = scores.topk(5)
    boxes = tokens(maps)[..., :4].gather(1, places[..., None].expand(-1, -1, 4))
    return best, boxes, labels.gather(1, places), places // 3, places % 3


def decoded_in_place(net, maps):
    y = maps.sigmoid()
    y[:, :2] *= 2
    y[:, 2:4] = y[:, 4:6] - 0.5
    return y


def added_to_zeros(net, maps):
    total = torch.zeros(maps.shape)
    total += maps.sigmoid()
    return total.flatten(2) @ tokens(maps)


ATTENTION = [written_out, by_einsum, shifted_windows, with_class_token, causal]
TAILS = {
    each.__name__: each for each in (*ATTENTION, best_boxes, decoded_in_place, added_to_zeros)
} | {
    "bmm": lambda _, y: torch.bmm(y.flatten(2), tokens(y)),
    "normalize": lambda _, y: F.normalize(y.mean((2, 3))),
    "norm": lambda _, y: y * y.norm(dim=(2, 3), keepdim=True),
    "whole batch": lambda _, y: y[: y.shape[0], :4].std(1),
    "mask for each image": lambda _, y: (
        y.std(1) * torch.ones(y.shape[0], 3)[torch.arange(y.shape[0])[:, None, None], 1]
    ),
    "variance": lambda _, y: y.std(1),
    "argmax": lambda _, y: y.argmax(1),
    "mask": lambda _, y: ((y > 0) & ~(y >= 0.5), (y < 0).to(torch.uint8)),
    "where": lambda _, y: torch.where(y > 0, y, -y / 3).masked_fill(y < -1, 7.0),
    "stack": lambda _, y: torch.stack([y[:, :8].flip(-1), y[:, 8:].exp()], -1).sum(-1),
}


def optimized(net, x, **options):
    return convswap.optimize(net, x, force="shift", **options)


def exported(fast, folder, **options):
    with no_warnings():
        convswap.export(fast, folder, **options)
    return runpy.run_path(str(folder / "model.py"))["Model"](2)


@pytest.mark.parametrize("name", TAILS)
@torch.no_grad()
def test_it_is_one_native_call_at_any_batch(name, launches):
    net, x = Net(TAILS[name]), torch.randn(3, 3, 8, 12)
    fast = optimized(net, x[:1])
    assert fast.report.export_blockers == ()
    launches.clear()
    with no_warnings(), noting_runs() as runs:
        assert_same(fast(x), net(x), 1e-5)
    assert len(launches) == len(runs) == 1
    fused = any(isinstance(each, Attention) for each in runs[0].node.region.operations)
    assert fused == (TAILS[name] in ATTENTION)


@pytest.mark.parametrize("name", ["shifted_windows", "with_class_token", "best_boxes", "mask"])
@torch.no_grad()
def test_it_loads_without_its_class_and_exports_every_size(name, tmp_path):
    net, sizes = Net(TAILS[name]), [(1, 3, 8, 12), (1, 3, 16, 8)]
    with no_warnings():
        convswap.save(optimized(net, torch.randn(sizes[0]), shapes=sizes[1:]), tmp_path / "m")
        fast = convswap.load(tmp_path / "m")
    with exported(fast, tmp_path) as run:
        for x in (torch.randn(2, *size[1:]) for size in sizes):
            with noting_runs() as runs:
                assert_same(fast(x), net(x), 1e-5)
            assert len(runs) == 1
            found = run(x.numpy())
            found = tuple(map(torch.tensor, found)) if type(found) is tuple else torch.tensor(found)
            assert_same(found, net(x), 1e-5)
        with pytest.raises(ValueError, match=r"\(3, 8, 12\) or \(3, 16, 8\)"):
            run(np.zeros((1, 3, 8, 8), np.float32))


@torch.no_grad()
def test_other_sizes_run_their_convolutions_in_regions_too():
    net = Net(shifted_windows)
    fast, x = optimized(net, torch.randn(1, 3, 8, 8)), torch.randn(1, 3, 12, 16)
    with no_warnings(), building_at_once(), noting_runs() as runs:
        assert_same(fast(x), net(x), 1e-5)
    assert "shift" in runs[0].node.runner.implementations(*runs[0].shapes).values()


@torch.no_grad()
def test_a_camera_frame_goes_in_as_it_is(tmp_path):
    steps = nn.Sequential(Resize((8, 8)), Normalize([0.5] * 3, [0.2] * 3))
    net = Net(lambda _, y: y.argmax(1), lambda n, x: n.steps(x.flip(-1).permute(0, 3, 1, 2) / 255))
    net.steps, frame = steps.eval(), torch.randint(256, (2, 20, 24, 3), dtype=torch.uint8)
    with no_warnings():
        convswap.save(optimized(net, frame), tmp_path / "m")
    with exported(convswap.load(tmp_path / "m"), tmp_path) as run:
        assert torch.equal(torch.from_numpy(run(frame.numpy())), net(frame))
        with pytest.raises(TypeError, match="must hold uint8"):
            run(frame.float().numpy())
    assert (
        "const uint8_t *const *inputs, int64_t *const *outputs"
        in (tmp_path / "model.h").read_text()
    )


def by_size(net, maps):
    if maps.shape[-1] % 4:
        raise ValueError("the width must be a multiple of 4")
    return maps.relu() if maps.shape[-1] > 8 else maps * int(maps.shape[-2])


@torch.no_grad()
def test_python_on_sizes_is_traced_for_each_planned_one(tmp_path):
    net, sizes = Net(by_size), [(1, 3, 8, 8), (1, 3, 6, 8), (1, 3, 8, 12)]
    fast = optimized(net, torch.randn(sizes[0]), shapes=sizes[1:])
    assert not fast.report.skipped
    with pytest.raises(ValueError, match="multiple of 4"):
        fast(torch.randn(1, 3, 8, 9))
    assert_same(fast(x := torch.randn(1, 3, 5, 4)), net(x), 1e-5)
    convswap.save(fast, tmp_path / "m")
    loaded = convswap.load(tmp_path / "m")
    with exported(loaded, tmp_path) as run:
        for x in map(torch.randn, sizes):
            assert_same(loaded(x), net(x), 1e-5)
            assert_same(torch.from_numpy(run(x.numpy())), net(x), 1e-5)
    with pytest.raises(InputError, match="without its class"):
        loaded(torch.randn(1, 3, 5, 4))


@pytest.mark.parametrize("tail", [lambda _, y: y, written_out])
@torch.no_grad()
def test_a_branch_on_a_weight_follows_that_weight(tail):
    net = Net(lambda n, y: tail(n, y.relu() if n.token.sum() > 0 else y))
    net.token.abs_()
    fast, x = optimized(net, torch.randn(1, 3, 8, 8)), torch.randn(1, 3, 8, 8)
    assert fast.report.export_blockers == ()
    net.token.neg_()
    fast.load_state_dict(net.state_dict())
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        assert_same(fast(x), net(x), 1e-5)


@torch.no_grad()
def test_a_table_that_python_keeps_is_computed_by_the_graph():
    def tail(net, maps):
        if "cpu" not in net.kept:
            net.kept["cpu"] = net.token.flatten().exp()
        return maps * net.kept["cpu"][:, None, None]

    net, x = Net(tail), torch.randn(1, 3, 8, 8)
    net.kept = {}
    for _ in ("empty", "filled"):
        fast = optimized(net, x)
        assert fast.report.export_blockers == ()
        assert_same(fast(x), net(x), 1e-5)


@torch.no_grad()
def test_results_that_are_views_of_one_tensor_still_are():
    net = Net(
        lambda n, y: (mixed := n.norm(written_out(n, y).transpose(1, 2).flatten(2)), mixed[:, 0])
    )
    fast = optimized(net, x := torch.randn(2, 3, 4, 4))
    assert fast.report.export_blockers == ()
    assert_same(found := fast(x), net(x), 1e-5)
    found[0].zero_()
    assert not found[1].any()


def blockers(net, x):
    return trace_sizes(net, [example := example_for(net, x)], example).export_blockers


@pytest.mark.parametrize(
    "tail",
    [
        lambda _, y: y.softmax(0) + y,
        lambda _, y: y.roll(1, 0),
        lambda _, y: y.roll(y.shape[0] // 3, 1).std(2),
        lambda _, y: tokens(y) @ y.flatten(2) / y.shape[0],
        lambda _, y: y.flatten(1).T @ y.flatten(1),
        # One image and two do not show these.
        lambda _, y: y.roll(2, 0).std(1),
        lambda _, y: y[:2].std(1),
        lambda _, y: y.transpose(0, 1)[..., -2:, :, :].std(0),
        lambda _, y: y.split(2)[0].std(1),
        lambda _, y: y[torch.arange(y.shape[0]) % 2].std(1),
        lambda _, y: y.std(1) + (torch.arange(y.shape[0]) // 2).view(-1, 1, 1),
        lambda _, y: y.std(1) + torch.tensor([0.0, 0, 1])[: y.shape[0], None, None],
        lambda _, y: y.std(1) * (torch.ones(y.shape[0]).sum() < 3),
        lambda _, y: y.std(1) if torch.ones(y.shape[0]).sum() < 3 else y.var(1),
    ],
)
def test_what_depends_on_the_other_images_is_not_taken_in(tail):
    net, x = Net(tail), torch.randn(3, 3, 4, 4)
    assert blockers(net, x[:1])
    with torch.no_grad():
        assert_same(optimized(net, x[:1])(x), net(x), 1e-5)


@torch.no_grad()
def test_indices_in_a_buffer_follow_that_buffer():
    net, x = Net(lambda n, y: y[:, n.order].std(2)), torch.randn(1, 3, 4, 4)
    net.register_buffer("order", torch.randperm(16))
    fast = optimized(net, x)
    assert fast.report.export_blockers == ()
    net.order = net.order.flip(0)
    fast.load_state_dict(net.state_dict())
    assert_same(fast(x), net(x), 1e-5)


@pytest.mark.parametrize(
    "tail",
    [
        lambda n, y: y[:, n.order + torch.zeros(16, dtype=torch.long)].std(2),
        lambda n, y: y.std(1) if torch.zeros(16).add_(n.order).sum() < 200 else y.var(1),
    ],
)
@torch.no_grad()
def test_a_guard_may_read_a_tensor_that_the_model_makes(tail, tmp_path):
    net, x = Net(tail), torch.randn(1, 3, 4, 4)
    net.register_buffer("order", torch.randperm(16))
    fast = optimized(net, x)
    for _ in range(2):
        with no_warnings():
            assert_same(fast(x), net(x), 1e-5)
    with exported(fast, tmp_path) as run:
        assert_same(torch.from_numpy(run(x.numpy())), net(x), 1e-5)


@torch.no_grad()
def test_a_number_wraps_round_as_it_does_in_torch():
    net = Net(lambda _, y: y, lambda _, x: (x > -56).float() + (x // 263).float())
    fast = optimized(net, x := torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8))
    assert fast.report.export_blockers == ()
    assert_same(fast(x), net(x), 1e-5)


def test_a_matrix_norm_is_not_taken_for_a_vector_norm():
    (found,) = blockers(Net(lambda _, y: torch.linalg.norm(y, 2, (2, 3))), torch.randn(1, 3, 4, 4))
    assert "matrix norm" in found


def test_every_blocker_is_listed_and_python_has_its_line():
    x = torch.randn(1, 3, 8, 8)
    found = blockers(Net(lambda _, y: y.cumsum(1).relu().sort(2)[0]), x)
    assert [each.split()[1] for each in found] == ["cumsum", "sort"]
    (found,) = blockers(Net(tail := lambda _, y: y if y.sum() > 0 else -y), x)
    assert f"test_fixed.py:{tail.__code__.co_firstlineno})" in found


@torch.no_grad()
def test_outputs_are_chosen_by_place_or_name_and_the_rest_need_no_kernel(tmp_path):
    net = Net(
        lambda n, y: {
            "order": y.sort(1)[0],
            "maps": y.relu(),
            "mean": y.mean((2, 3)),
            "more": n.conv(y[:, :3]),
        }
    )
    fast = optimized(net, x := torch.randn(1, 3, 8, 8))
    with pytest.raises(InputError, match="sort"):
        convswap.export(fast, tmp_path)
    with pytest.raises(InputError, match=r"1 is output\['maps'\]"):
        convswap.export(fast, tmp_path, outputs=["map"])
    with exported(fast, tmp_path, outputs=["mean", 1]) as run:
        found = tuple(map(torch.from_numpy, run(x.numpy())))
    assert_same(found, (net(x)["mean"], net(x)["maps"]), 1e-5)


def test_further_sizes_add_no_weights_to_an_export(tmp_path):
    net, sizes = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1)).eval(), []
    for shapes in ([], [(1, 256, 8, 8), (1, 256, 14, 14)]):
        convswap.export(
            convswap.optimize(net, torch.randn(1, 256, 24, 24), shapes=shapes), tmp_path
        )
        sizes.append((tmp_path / "model.o").stat().st_size)
    assert sizes[1] - sizes[0] < net[0].weight.nbytes / 2


def test_a_call_does_not_wait_for_another_thread(tmp_path):
    x = torch.randn(1, 3, 8, 8)
    with exported(optimized(Net(lambda _, y: y), x), tmp_path) as run, run._handle():
        other = threading.Thread(target=run, args=(x.numpy(),))
        other.start()
        other.join(30)
        assert not other.is_alive()


@torch.no_grad()
def test_a_tie_in_the_region_is_judged_by_the_scores_before_it(tmp_path):
    net = Net(lambda _, y: y.argmax(1))
    net.conv.weight[1:] = net.conv.weight[0] * (1 + 1e-7 * torch.randn(15, 3, 3, 3))
    net.conv.bias.zero_()
    fast = convswap.optimize(net, torch.randn(1, 3, 16, 16), force="winograd")
    assert "before a top-k" in fast.report.parity.note
    exported(fast, tmp_path, target="avx2").close()
