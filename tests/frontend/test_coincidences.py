"""What a check of values on the example cannot see: other sizes, layouts and precisions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.loading import NativeRoutine
from convswap.ir.ops.resize import Resize
from convswap.ir.types import ValueType
from tests.cases.graphs import (
    CHANNELS,
    Net,
    assert_agrees,
    assert_behaves,
    conv,
    forced,
    image,
    in_regions,
)
from tests.cases.operations import kernel_of


def after_conv(function):
    return Net(lambda m, x: function(m.conv(x)), conv=conv()).eval()


@pytest.mark.filterwarnings("ignore:convswap")
@pytest.mark.parametrize(
    "function",
    [
        lambda y: (z := y.view(-1, 2, 4, 10, 10)).cumsum(1).reshape(z.size(0), -1),
        lambda y: y.view(-1, 2, 2, 2, 10, 10).flatten(1, 2).transpose(1, 2).flatten(1, 2).relu(),
    ],
)
def test_a_view_of_many_axes_whose_first_is_the_batch_only_on_the_example(function):
    model = after_conv(function)
    reference = in_regions(model, image())
    assert_behaves(reference, model, image(3))
    assert_agrees(reference, model, image(3, 20, 10))


def test_a_result_that_the_model_made_contiguous_is_so():
    model = after_conv(lambda y: y.transpose(0, 1).contiguous())
    assert in_regions(model, image(1))(image(3)).is_contiguous()


def test_tokens_are_scaled_by_a_number_at_any_size():
    model = after_conv(lambda y: y.permute(0, 2, 3, 1).reshape(y.size(0), -1, 4) * 2 - 0.5)
    assert_behaves(forced(model), model, image(3, 6, 14))


def test_a_volume_takes_a_gate_of_one_channel():
    def forward(m, x):
        y = m.conv(x)
        return y * m.gate(y).sigmoid()

    model = Net(forward, conv=nn.Conv3d(2, 4, 3, padding=1), gate=nn.Conv3d(4, 1, 1)).eval()
    reference = in_regions(model, torch.randn(2, 2, 4, 5, 6))
    assert_behaves(reference, model, torch.randn(1, 2, 3, 4, 5))


def test_rms_norm_keeps_its_default_epsilon_in_half_precision():
    model = after_conv(lambda y: F.rms_norm(y.flatten(2).transpose(1, 2), [CHANNELS])).bfloat16()
    faint = image().bfloat16() / 100
    torch.testing.assert_close(in_regions(model, faint)(faint), model(faint), atol=0.05, rtol=0.05)


def test_taps_of_an_antialiased_resize_with_aligned_corners():
    resize = Resize((0,), (2, 6), mode="bicubic", align_corners=True, antialias=True)
    x = torch.randn(1, 1, 2, 120)
    kernel = kernel_of(resize, [ValueType((1, 2, 120))], ValueType((1, 2, 6)), host_target())
    torch.testing.assert_close(NativeRoutine(kernel)(x), resize(x), atol=1e-5, rtol=0)
