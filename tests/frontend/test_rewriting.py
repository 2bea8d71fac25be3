"""Models that break careless rewriters, with every implementation forced, on two shapes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, Conv2dSame, ScaledStdConv2d, StdConv2d
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision.ops import FrozenBatchNorm2d

import convswap
from convswap.tuning.rules import implementation_names
from tests.cases.graphs import CHANNELS, Net, assert_behaves, image, no_warnings, ran, randomised
from tests.cases.graphs import conv as dense_conv

CASES = {}


def case(convs):
    """Registers a model maker, with the number of convolution calls that regions must run."""

    def register(make):
        CASES[make.__name__] = make, convs
        return make

    return register


def norm(**settings):
    return nn.BatchNorm2d(CHANNELS, **settings)


@case(2)
def conv_called_twice(conv):
    return Net(lambda m, x: m.b(m.conv(m.a(m.conv(x)).relu())), conv=conv(), a=norm(), b=norm())


@case(1)
def conv_with_a_second_reader(conv):
    def forward(m, x):
        y = m.conv(x)
        return m.norm(y).relu(), y

    return Net(forward, conv=conv(), norm=norm())


@case(2)
def norm_without_affine_or_statistics(conv):
    return nn.Sequential(conv(), norm(affine=False), conv(), norm(track_running_stats=False))


@case(1)
def norm_with_activation(conv):
    return nn.Sequential(conv(), BatchNormAct2d(CHANNELS, act_layer=nn.SiLU))


@case(1)
def norm_subclass_that_does_more(conv):
    class Squashing(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    return nn.Sequential(conv(), Squashing(CHANNELS))


@case(1)
def frozen_norm_with_own_epsilon(conv):
    return nn.Sequential(conv(), FrozenBatchNorm2d(CHANNELS, eps=0.3), nn.ReLU())


@case(1)
def conv_with_bias(conv):
    return nn.Sequential(conv(bias=True), norm(), nn.ReLU6())


@case(2)
def conv_that_pads_itself(conv):
    return nn.Sequential(conv(Conv2dSame), norm(), conv(Conv2dSame, stride=2))


@case(2)
def conv_that_standardises(conv):
    return nn.Sequential(conv(StdConv2d), norm(), conv(ScaledStdConv2d))


@case(3)
def padding_modes(conv):
    modes = ("reflect", "circular")
    return nn.Sequential(*(conv(padding_mode=mode) for mode in modes), conv(padding="same"))


@case(2)
def parametrised_convs(conv):
    normalised, spectral = parametrizations.weight_norm(conv()), nn.utils.spectral_norm(conv())
    spectral(image())  # its power iteration starts from a random vector
    normalised.parametrizations.weight.original0.data.uniform_(0.5, 2)
    return nn.Sequential(normalised, norm(), spectral)


@case(1)
def mask_still_attached(conv):
    return nn.Sequential(prune.l1_unstructured(conv(), "weight", 0.5), norm())


@case(2)
def hooks_that_change_values(conv):
    model = nn.Sequential(conv(), norm(), nn.ReLU(), conv(), norm())
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    model[4].register_forward_pre_hook(lambda module, args: args[0] + 1)
    return model


@case(1)
def functional_conv(conv):
    def forward(m, x):
        return F.conv2d(x, weight=m.weight * m.mask, padding=1, groups=m.groups)

    layer = conv()
    mask = torch.rand_like(layer.weight) > 0.5
    return Net(forward, weight=layer.weight, mask=mask, groups=layer.groups)


@case(2)
def in_place_results_unused(conv):
    def forward(m, x):
        y = m.a(x)
        y.relu_()
        z = m.b(y)
        y.mul_(3)
        z.tanh_()
        y.sin_()
        return y, z

    return Net(forward, a=conv(), b=conv())


@case(3)
def writes_through_views(conv):
    def forward(m, x):
        y = m.a(x)
        half, before = y[:, :4], m.b(y)
        half.relu_()
        y[:, 4:] *= 2
        return before + m.c(y), half

    return Net(forward, a=conv(), b=conv(), c=conv())


@case(1)
def write_into_the_input(conv):
    return nn.Sequential(nn.ReLU(inplace=True), conv(), norm())


@case(2)
def added_to_its_own_convolution(conv):
    def forward(m, x):
        y = x + m.a(x)
        y += m.b(y)
        return y + y

    return Net(forward, a=conv(), b=conv())


@case(1)
def view_after_conv(conv):
    return Net(lambda m, x: m.conv(x).view(x.size(0), -1), conv=conv())


@case(2)
def all_zero_layer(conv):
    model = Net(lambda m, x: m.b(x + m.norm(m.a(x))), a=conv(), b=conv(), norm=norm())
    nn.init.zeros_(model.a.weight)
    return model


@case(2)
def subnormal_weights(conv):
    model = Net(lambda m, x: m.b(x + m.a(x)), a=conv(bias=True), b=conv())
    model.a.weight.data[:4] *= 1e-39
    model.a.bias.data[:4] = 1e-40
    return model


@case(3)
def pooling_concat_and_gate(conv):
    def forward(m, x):
        y = torch.cat([m.a(x), m.norm(x).relu()], 1)
        y = F.avg_pool2d(F.max_pool2d(y, 3, 2, 1), 2, ceil_mode=True)
        gate = m.b(m.c(x).mean((2, 3), keepdim=True)).sigmoid()
        return y, x * gate.expand_as(x)

    return Net(forward, a=conv(), b=conv(), c=conv(), norm=norm())


CONV_FOR = {"depthwise": partial(dense_conv, groups=CHANNELS)}
IMPLEMENTATIONS = [name for name in implementation_names() if name != "semi_structured"]  # CUDA


@pytest.mark.parametrize("force", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", CASES)
def test_behaves_like_the_original(name, force):
    make, convs = CASES[name]
    model = randomised(make(CONV_FOR.get(force, dense_conv)))
    fast = convswap.optimize(model, image(), force=force)
    assert len(fast.report.layers) == convs
    strided = sum(row.stride != (1, 1) for row in fast.report.layers)  # some decline these
    for x in (image(), image(3, 13, 7)):
        with no_warnings():
            assert_behaves(fast, model, x)
        used = ran(fast, x)
        assert len(used) == convs
        assert used.count(force) >= convs - strided


@pytest.mark.parametrize("force", IMPLEMENTATIONS)
def test_nan_survives_a_fused_relu(force):
    conv = CONV_FOR.get(force, dense_conv)
    model = randomised(nn.Sequential(conv(), norm(), nn.ReLU()))
    fast = convswap.optimize(model, image(), force=force)
    assert fast.report.layers[0].activation == "relu"
    for x in (image(), image(3, 13, 7)):
        x[0, :, 4, 4] = torch.nan
        actual, expected = fast(x), model(x)
        # Transforms spread a NaN over their whole tile, but never to another image.
        assert actual[expected.isnan()].isnan().all()
        assert actual[1:].isfinite().all()


@pytest.mark.parametrize("force", IMPLEMENTATIONS)
def test_any_input_layout_and_a_fresh_output(force):
    conv = CONV_FOR.get(force, dense_conv)
    model = randomised(Net(lambda m, x: (x + m.norm(m.conv(x))).relu_(), conv=conv(), norm=norm()))
    fast = convswap.optimize(model, image(), force=force)
    first = fast(x := image())
    for other in (
        image(5),
        image().contiguous(memory_format=torch.channels_last),
        image(4, 21, 30)[1::2, :, 1::2, ::3],
        image().transpose(2, 3),
        image(1).expand(3, -1, -1, -1),
    ):
        before = other.clone()
        torch.testing.assert_close(fast(other), model(other), rtol=1e-4, atol=1e-4)
        assert torch.equal(other, before)
        assert ran(fast, other) == [force]
    assert fast(image(0)).shape == (0, CHANNELS, 10, 10)
    torch.testing.assert_close(first, model(x), rtol=1e-4, atol=1e-4)
