"""Models with other ranks, axis orders and operators: each is one native call, at any size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import CNBlock, LayerNorm2d
from torchvision.models.shufflenetv2 import InvertedResidual

import convswap
from convswap.frontend.capture.flow import overlapping_views
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import graphs_of, noting_runs
from tests.cases.graphs import (
    CHANNELS,
    Net,
    assert_agrees,
    assert_behaves,
    conv,
    forced,
    image,
    in_regions,
    no_warnings,
    ran,
    randomised,
)

C = CHANNELS


def sequence(batch=2, length=21):
    return torch.randn(batch, C, length)


def with_anchors(y):
    rows, columns = (torch.arange(size, dtype=y.dtype) + 0.5 for size in y.shape[2:])
    grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).view(1, 2, -1)
    before, after = y.flatten(2)[:, :4].chunk(2, 1)
    return torch.cat((grid - before, grid + after), 1) / y.shape[3]


def with_guards(y):
    torch._assert(y.shape[2] > 2, "too small")
    return y * int(y.shape[1])


def detector_levels(y):
    levels = [each.view(y.shape[0], C, -1) for each in (y, F.max_pool2d(y, 2), F.avg_pool2d(y, 3))]
    return torch.cat(levels, 2).view(y.shape[0], 2, 4, -1).transpose(1, 2).softmax(1)


def channel_attention(y):
    return y * (y.max(1, keepdim=True)[0] + y.mean(1, keepdim=True)).sigmoid()


def handwritten_norm(y):
    centred = y - y.mean(1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-2)


def focus(y):
    return torch.cat([y[..., ::2, ::2], y[..., 1::2, ::2], y[..., ::2, 1::2]], 1)


def coordinate_attention(y):
    strips = torch.cat([y.mean(3, keepdim=True), y.mean(2, keepdim=True).transpose(2, 3)], 2)
    down, across = strips.tanh().split([y.shape[2], y.shape[3]], 2)
    return y * down * across.permute(0, 1, 3, 2)


def anchors_last(y):
    return y.view(y.size(0), 2, 4, *y.shape[2:]).permute(0, 1, 3, 4, 2).reshape(y.size(0), -1, 4)


def functions(**by_name):
    return {name: lambda f=f: Net(lambda m, y: f(y)) for name, f in by_name.items()}


# Each follows a convolution of an image with even sides.
AFTER_CONV2D = {
    **functions(
        to_another_size=lambda y: y + F.interpolate(y[..., 1:, :3], y.shape[2:], mode="bilinear"),
        rejoined=lambda y: torch.cat([*y.chunk(2, 1), y[:, 4:].relu()], 1),
        numpy_keywords=lambda y: torch.cat([y, y.mean(axis=1, keepdims=True)], axis=1),
        swapped_halves=lambda y: torch.cat(y.split(5, 1)[::-1], 1),
        picked=lambda y: (y[:, 2, None, -1] + y.narrow(2, -2, 1)[:, :, 0]).sum(1),
        squeezed=lambda y: y.amax((2, 3), keepdim=True).squeeze(3).unsqueeze(1).log_softmax(2),
        arithmetic=lambda y: torch.maximum(2 / (1 + y.exp()), -y.clone()).clamp(min=0.3).log(),
        tokens=lambda y: F.rms_norm(y.flatten(2).transpose(1, 2), [C]),
        channels_last=lambda y: y.permute(0, 2, 3, 1).contiguous(),
        **{each.__name__: each for each in (with_anchors, with_guards, detector_levels, focus)},
        **{each.__name__: each for each in (channel_attention, coordinate_attention)},
        **{each.__name__: each for each in (handwritten_norm, anchors_last)},
    ),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "adaptive": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((3, 4)), nn.AdaptiveMaxPool2d(1)),
    "shuffles": lambda: nn.Sequential(
        nn.PixelShuffle(2), nn.PixelUnshuffle(4), nn.ChannelShuffle(2)
    ),
    "norms": lambda: nn.Sequential(
        nn.GroupNorm(2, C), nn.Mish(), nn.InstanceNorm2d(C, affine=True)
    ),
    "gates": lambda: nn.Sequential(nn.PReLU(C), nn.GLU(1), nn.ELU(0.5, inplace=True)),
    "convnext": lambda: nn.Sequential(LayerNorm2d(C), CNBlock(C, 0.5, 0.1), conv()),
    "shufflenet": lambda: nn.Sequential(InvertedResidual(C, C, 1), InvertedResidual(C, C, 1)),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(C, 4, 4, 2, 1), nn.BatchNorm2d(4)),
}
AFTER_CONV1D = {
    **functions(
        gated=lambda y: y * y.mean(2).sigmoid()[..., None],
        along_time=lambda y: F.layer_norm(y.softmax(-1), y.shape[-1:]),
    ),
    "block": lambda: nn.Sequential(
        nn.BatchNorm1d(C), nn.ReLU(True), nn.Conv1d(C, C, 4, 2, 3, 2, 2)
    ),
    "pools": lambda: nn.Sequential(nn.MaxPool1d(2), nn.AvgPool1d(3, 1, 1), nn.AdaptiveAvgPool1d(4)),
    "padded": lambda: nn.Conv1d(C, C, 3, padding="same", padding_mode="reflect"),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, C), nn.InstanceNorm1d(C), nn.PReLU()),
    "enlarged": lambda: nn.Sequential(
        nn.ConvTranspose1d(C, C, 7, 3, 2), nn.Upsample(50, None, "linear")
    ),
    "head": lambda: nn.Sequential(
        nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(C, 3), nn.Softmax(1)
    ),
    "per_token": lambda: Net(
        lambda m, y: y + (m.fc(m.norm(y.transpose(1, 2))) * m.gain).transpose(1, 2),
        norm=nn.LayerNorm(C),
        fc=nn.Linear(C, C),
        gain=nn.Parameter(torch.randn(C)),
    ),
}


def assert_one_native_call(model, example, other, launches):
    fast = forced(randomised(model), example)
    assert not fast.report.skipped
    (graph,) = graphs_of(fast)
    in_torch = {
        node.target for node in graph.review().program.graph.nodes if node.op == "call_method"
    }
    assert in_torch <= {"unsqueeze", "flatten", "contiguous"}
    for x in (example, other):
        launches.clear()
        with no_warnings():
            assert_behaves(fast, model, x)
        assert len(launches) == 1
    return fast


@pytest.mark.parametrize("name", AFTER_CONV2D)
def test_maps(name, launches):
    model = nn.Sequential(conv(), AFTER_CONV2D[name]())
    assert_one_native_call(model, image(), image(3, 6, 14), launches)


@pytest.mark.parametrize("name", AFTER_CONV1D)
def test_sequences(name, launches):
    model = nn.Sequential(nn.Conv1d(C, C, 3, padding=1), AFTER_CONV1D[name]())
    assert_one_native_call(model, sequence(), sequence(3, 40), launches)


def test_volumes(launches):
    def forward(m, x):
        y = F.max_pool3d(m.stem(x), (2, 3, 3), (1, 2, 2), (0, 1, 1))
        y = torch.cat([F.relu(y + m.block(y)), y], 1)
        pooled = F.adaptive_avg_pool3d(F.avg_pool3d(y, 2, ceil_mode=True), 1)
        return y * pooled.sigmoid(), m.fc(pooled.flatten(1))

    stem = nn.Sequential(nn.Conv3d(2, 4, (3, 5, 3), (1, 2, 1), 1), nn.BatchNorm3d(4), nn.ReLU(True))
    block = nn.Sequential(
        nn.Conv3d(4, 4, 3, padding="same"), nn.Conv3d(4, 4, 1), nn.GroupNorm(2, 4)
    )
    model = randomised(Net(forward, stem=stem, block=block, fc=nn.Linear(8, 3)))
    fast = forced(model, torch.randn(2, 2, 5, 12, 7))
    assert (fast.report.layers[0].operation, fast.report.layers[0].activation) == ("conv3d", "relu")
    for x in (torch.randn(2, 2, 5, 12, 7), torch.randn(1, 2, 8, 9, 10)):
        launches.clear()
        assert_behaves(fast, model, x)
        assert len(launches) == 1


@pytest.mark.parametrize(("divisor", "calls"), [(None, 1), (5, 2)])
def test_a_3d_average_has_a_kernel_unless_its_divisor_is_given(divisor, calls, launches):
    pool = nn.AvgPool3d(3, 2, 1, count_include_pad=False, divisor_override=divisor)
    model = nn.Sequential(nn.Conv3d(2, 4, 1), pool, nn.Conv3d(4, 2, 1))
    x = torch.randn(2, 2, 5, 6, 7)
    fast = forced(model.eval(), x)
    launches.clear()
    assert_behaves(fast, model, x)
    assert len(launches) == calls


@pytest.mark.parametrize("stride", [1, (2, 3, 1)])
def test_every_geometry_of_a_3d_convolution(stride):
    for kernel, padding, dilation in torch.cartesian_prod(*map(torch.arange, (3, 4, 2))).tolist():
        layers = [nn.Conv3d(2, 2, kernel + 1, stride, padding, dilation + 1, g) for g in (1, 2)]
        model = nn.Sequential(*layers).eval()
        reference = in_regions(model, torch.randn(1, 2, 14, 17, 9))
        assert_behaves(reference, model, torch.randn(2, 2, 13, 19, 10))


@pytest.mark.parametrize("stride", [1, 2, (3, 2)])
def test_every_geometry_of_a_transposed_convolution(stride):
    for kernel, padding, dilation in torch.cartesian_prod(*map(torch.arange, (5, 4, 2))).tolist():
        extra = (kernel + padding) % 2 * (stride != 1 or dilation > 0)
        layer = nn.ConvTranspose2d(
            C, 4, (kernel + 1, 3), stride, padding, extra, 2, True, dilation + 1
        )
        assert_behaves(in_regions(layer.eval(), image()), layer, image(1, 9, 8))


def test_a_convnext_block_is_three_layers_and_a_norm():
    fast = forced(randomised(CNBlock(C, 0.5, 0.0)), force="ellr")
    rows = [(r.operation, r.implementation, r.activation, r.residual) for r in fast.report.layers]
    assert rows == [
        ("conv2d", "ellr", "identity", False),
        ("linear", "ellr", "gelu", False),
        ("linear", "ellr", "identity", True),
    ]
    with noting_runs() as runs:
        fast(image())
    assert len(runs[0].node.region.operations) == 4


def test_new_layers_have_rows_and_load_with_their_plans(tmp_path):
    layers = nn.Conv1d(C, 4, 5, 2), nn.BatchNorm1d(4), nn.Tanh(), nn.ConvTranspose1d(4, 2, 3, 2)
    model = randomised(nn.Sequential(*layers))
    fast = forced(model, sequence(), force="ellr")
    rows = [
        (r.operation, r.output_shape, r.kernel, r.stride, r.sparsity) for r in fast.report.layers
    ]
    assert rows == [
        ("conv1d", (2, 4, 1, 9), (1, 5), (1, 2), 0),
        ("conv_transpose1d", (2, 2, 1, 19), (1, 3), (1, 2), 0),
    ]
    assert (fast.report.layers[0].activation, fast.report.timing.batch) == ("tanh", 2)
    convswap.save(fast, path := tmp_path / "model.safetensors")
    loaded = convswap.load(path)
    assert ran(loaded, sequence()) == ["ellr", "ellr"]
    assert_behaves(loaded, model, sequence(1, 30))


@pytest.mark.filterwarnings("ignore:convswap")
@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.split(5, 2)[-1] * 2,  # another number of parts
        lambda y: y.reshape(-1, C, 10, 10).relu(),  # another batch
        lambda y: y[:, :, 3:4].expand(-1, -1, 2, -1) / y.shape[0],
        lambda y: y[:, :, 9:].squeeze(2).relu(),  # nothing to squeeze
        lambda y: y - y.mean(0) + y.transpose(0, 1).softmax(1).transpose(0, 1),
    ],
)
def test_what_holds_only_at_the_size_of_the_example(function):
    model = Net(lambda m, x: function(m.conv(x)), conv=conv()).eval()
    reference = in_regions(model, image())
    assert_behaves(reference, model, image())
    assert_agrees(reference, model, image(3, 20, 10))


def test_writes_through_views_of_a_sequence():
    def forward(m, x):
        y = m.a(x)
        tokens, before = y.transpose(1, 2), m.b(y)
        tokens[:, 2:].sin_()
        return before + m.b(y), m.fc(tokens).cos_()

    model = Net(forward, a=nn.Conv1d(C, C, 1), b=nn.Conv1d(C, C, 3), fc=nn.Linear(C, C)).eval()
    assert_behaves(in_regions(model, sequence()), model, sequence(3, 9))


def test_linear_layers_away_from_convolutions_stay_as_they_are():
    def forward(m, x):
        heads = m.conv(x).flatten(2).transpose(1, 2).unflatten(2, (2, 2, -1)).cumsum(1)
        return m.fc((heads.transpose(2, 3) * 2).flatten(2))

    model = Net(forward, conv=conv(), fc=nn.Linear(C, C)).eval()
    fast = forced(model)
    assert [row.name for row in fast.report.layers] == ["conv"]
    assert_behaves(fast, model, image(3, 7, 5))


def test_views_that_are_returned_and_also_read():
    def forward(m, x):
        y = m.conv(x)
        fixed, rows = y.cumsum(2).view(2, C, -1), y[:, :, :, 0]
        return fixed, rows, m.line(fixed), m.line(rows)

    model = Net(forward, conv=conv(), line=nn.Conv1d(C, C, 1)).eval()
    assert_behaves(in_regions(model, image()), model, image(2, 7, 5))


@pytest.mark.parametrize(
    "results",
    [
        lambda x, y: (y, y[:, :2]),
        lambda x, y: (y.flatten(2), y.permute(0, 2, 3, 1)[..., 1:]),
        lambda x, y: (x[:, :2], y + x),
        lambda x, y: (y[:, :3], y[:, 2:4]),
        lambda x, y: (y[:, :, 0], y[..., 0]),
        lambda x, y: (y.chunk(4, 1)[0], y.chunk(2, 1)[0].flatten(2)),
    ],
)
def test_results_that_overlap_still_do(results):
    model = Net(lambda m, x: results(x, m.conv(x)), conv=nn.Conv2d(8, 8, 1)).eval()
    example = torch.randn(1, 8, 5, 5)
    fast, written = convswap.optimize(model, example, force="shift"), []
    for each in (model, fast):
        x = example.clone()
        with torch.no_grad(), noting_runs() as runs:
            first, second = each(x)
        first.zero_()
        written.append((x, second))
    assert runs
    torch.testing.assert_close(*written)


@pytest.mark.parametrize(
    "results, apart",
    [
        (lambda y: y.chunk(2, 1), True),
        (lambda y: (y[:, :3].flatten(2), y[:, 3:]), True),
        (lambda y: (y[..., :-1], y[..., -1]), True),
        (lambda y: (y[:, :, : (half := y.shape[2] // 2)], y[:, :, half:]), True),
        (lambda y: (y[:, :, :2], y[:, :, -2:]), False),  # on a smaller image
    ],
)
def test_results_that_never_overlap_come_from_the_region(results, apart):
    model = Net(lambda m, x: results(m.conv(x)), conv=nn.Conv2d(8, 8, 1)).eval()
    (trace,) = capture(model, example_for(model, torch.randn(1, 8, 5, 5))).traces
    assert bool(overlapping_views(trace.graph())) != apart


@pytest.mark.parametrize("layer, sides", [(nn.Conv1d, 1), (nn.ConvTranspose1d, 1), (nn.Conv3d, 3)])
def test_a_layer_under_python_code_is_swapped(layer, sides):
    model = Net(lambda m, x: m.conv(x if x.sum() > 0 else -x), conv=layer(8, 8, 3)).eval()
    x = torch.randn(1, 8, *[5] * sides)
    fast = convswap.optimize(model, x, force="shift")
    assert ran(fast, x) == ["shift"]
    torch.testing.assert_close(fast(x), model(x))
