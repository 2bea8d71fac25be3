"""What joins a region, what is folded into its layers, and what its edges keep."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.tracer import capture
from convswap.frontend.fusion.fuser import Fusion, PlacedRegion, schedule
from convswap.ir.ops.conv import Conv, Linear
from convswap.ir.ops.elementwise import Combine
from convswap.ir.ops.pool import Reduce
from convswap.ir.region import Sized
from tests.cases.graphs import (
    CHANNELS,
    Net,
    assert_agrees,
    assert_behaves,
    assert_falls_back,
    assert_same,
    block,
    conv,
    forced,
    image,
    ran,
    randomised,
)


def regions(model, x):
    (trace,) = capture(model, example_for(model, x)).traces
    return [
        item.region for item in schedule(Fusion(trace, model)) if isinstance(item, PlacedRegion)
    ]


def test_a_residual_block_is_two_fused_convs():
    def forward(m, x):
        y = m.norm(m.conv(m.drop(m.skip(m.first(x)))))
        y += x
        return F.relu(y, inplace=True)

    parts = {"conv": conv(), "norm": nn.BatchNorm2d(CHANNELS), "drop": nn.Dropout()}
    model = randomised(Net(forward, first=block(), skip=nn.Identity(), **parts))
    (region,) = regions(model, image())
    assert [(op.name, op.inputs, op.activation.kind) for op in region.operations] == [
        ("first.0", (0,), "relu"),
        ("conv", (1, 0), "relu"),
    ]


def test_handwritten_swish_and_gates_stay_in_the_region():
    def forward(m, x):
        y = m.a(x)
        y = y * y.sigmoid()
        return (y * m.b(F.adaptive_avg_pool2d(y, 1)).sigmoid().expand_as(y)).mean((2, 3))

    (region,) = regions(Net(forward, a=conv(), b=conv()).eval(), image())
    assert [type(op) for op in region.operations] == [Conv, Reduce, Conv, Combine, Reduce]
    assert region.operations[0].activation.kind == "silu"


@pytest.mark.parametrize(
    "flatten", [lambda y: y.flatten(1), lambda y: y.view(y.size(0), -1), lambda y: y.view(-1, 200)]
)
def test_a_classifier_joins_the_region(flatten):
    head = nn.Sequential(nn.Linear(200, 7), nn.ReLU(True), nn.Dropout(), nn.Linear(7, 3, False))
    model = Net(lambda m, x: m.head(flatten(m.conv(x))).sin_(), conv=conv(stride=2), head=head)
    (region,) = regions(model.eval(), image())
    assert [type(op) for op in region.operations] == [Conv, Sized, Linear, Linear]
    assert [op.activation.kind for op in region.convs.values()] == ["identity", "relu", "identity"]
    assert len(region.outputs) == 1
    assert_behaves(forced(model), model, image(3))


@pytest.mark.filterwarnings("ignore:convswap")
@pytest.mark.parametrize("between", [nn.Identity(), nn.Tanh()])
def test_a_view_that_splits_larger_images_into_rows_still_does(between):
    parts = {"conv": conv(), "between": between, "fc": nn.Linear(800, 3)}
    model = Net(lambda m, x: m.fc(m.between(m.conv(x)).view(-1, 800)), **parts).eval()
    assert_agrees(forced(model), model, image(2, 20, 10))


def test_folded_constants_have_no_subnormals():
    model = randomised(nn.Sequential(conv(bias=True), nn.BatchNorm2d(CHANNELS)))
    model[1].weight.data[:3] = 1e-38
    model[1].bias.data[:3] = 1e-40
    (region,) = regions(model, image())
    for constant in region.operations[0].weights():
        assert not constant[:3].any()
        assert constant[3:].all()


def test_a_map_made_from_sizes_alone_does_not_tie_the_region_to_one_batch_size():
    def forward(m, x):
        return m.conv(x) + torch.ones(1, CHANNELS, *x.shape[2:]).cumsum(3)

    model = Net(forward, conv=conv()).eval()
    fast = forced(model, image(1))
    assert_behaves(fast, model, image(4))
    assert ran(fast, image(4)) == ["shift"]


def test_a_view_that_relies_on_channels_last():
    def forward(m, x):
        return m.conv(x).permute(0, 2, 3, 1).view(-1, CHANNELS)

    model = Net(forward, conv=conv()).eval().to(memory_format=torch.channels_last)
    fast = forced(model)
    assert_behaves(fast, model, image(3))
    assert ran(fast, image()) == ["shift"]


def test_outputs_of_one_region_keep_their_own_layouts():
    def forward(m, x):
        return m.a(x).permute(0, 2, 3, 1).view(-1, CHANNELS), m.b(x).view(-1)

    model = Net(forward, a=conv().to(memory_format=torch.channels_last), b=conv()).eval()
    fast = forced(model)
    assert_behaves(fast, model, image(3))
    assert ran(fast, image()) == ["shift", "shift"]
    with pytest.warns(RuntimeWarning, match="layout"):
        assert_falls_back(forced(model, image(2, 1, 1)), model, image())


@pytest.mark.parametrize("join", [torch.add, torch.mul])
def test_inputs_of_two_batch_sizes_run_the_original_with_a_warning(join):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = conv(), conv()

        def forward(self, x, template):
            return join(self.a(x), self.b(template))

    model = Pair().eval()
    fast, inputs = forced(model, (image(1), image(1))), (image(3), image(1))
    with pytest.warns(RuntimeWarning, match="batches of 1 and 3 images"):
        assert_same(fast(*inputs), model(*inputs))
