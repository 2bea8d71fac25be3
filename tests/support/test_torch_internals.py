"""Each private name of torch still means what convswap takes it to mean."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune

from convswap.support import torch_internals as internals


def test_writes_are_counted_and_views_share_a_storage():
    x = torch.zeros(4)
    before = internals.write_count(x)
    x[:2].add_(1)
    assert internals.write_count(x) == before + 1
    assert internals.storage_id(x[:0]) == internals.storage_id(x)
    assert internals.storage_id(x.clone()) != internals.storage_id(x)


def test_gradient_and_autocast_switches():
    with torch.enable_grad():
        internals.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    with torch.autocast("cpu"):
        assert internals.any_autocast_enabled()
        with internals.autocast_disabled():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_whatever_intercepts_operations_is_noticed():
    class Passing(internals.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    seen = []

    def look(x):
        seen.append(internals.operations_are_intercepted())
        return x + 1

    look(x := torch.ones(2))
    for mode in (torch.autocast("cpu"), Passing(), forward_ad.dual_level()):
        with mode:
            look(x)
    torch.func.vmap(look)(x)
    torch.jit.trace(look, x, check_trace=False)
    assert seen == [False, True, True, True, True, True]


def test_a_modules_tables():
    model = nn.Sequential(norm := nn.BatchNorm2d(2))
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    assert internals.child_table(model) == {"0": norm}
    assert list(internals.parameter_table(norm)) == ["weight", "bias"]
    assert internals.buffer_table(norm)["running_var"] is norm.running_var
    assert internals.transient_buffers(norm) == {"scratch"}
    assert {*internals.MODULE_TABLES, internals.TRANSIENT_BUFFERS} <= vars(norm).keys()
    assert getattr(norm, internals.COMPILED_CALL) is None
    assert internals.uncompiled(norm) is None


def test_hook_tables():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(print)
    layer.register_full_backward_hook(repr)
    layer.register_full_backward_pre_hook(len)
    prune.identity(layer, "bias")
    assert list(internals.forward_hooks(layer).values()) == [print]
    assert list(map(internals.masked_name, internals.forward_pre_hooks(layer).values())) == ["bias"]
    assert [list(t.values()) for t in internals.backward_hook_tables(layer)] == [[repr], [len]]
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert any(internals.GLOBAL_HOOKS)
    assert not any(internals.GLOBAL_HOOKS)


def test_converting_and_loading():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_load_state_dict_pre_hook(lambda *_: pytest.fail("the hook ran"))
    internals.clear_state_dict_hooks(layer)
    internals.convert_tensors(layer, torch.Tensor.double, True)
    internals.load_own_tensors(layer, {"weight": torch.ones(1, 1)}, "", {}, True, [], [], [])
    assert (layer.weight.dtype, layer.weight.item()) == (torch.float64, 1)


def test_trees_operators_and_the_library():
    assert internals.tree_leaves(internals.tree_map(abs, {"a": [-1, (-2,)]})) == [1, 2]
    assert internals.is_registered_operator(torch.ops.aten.relu)
    assert internals.is_registered_operator(torch.ops.aten.relu.default)
    assert not internals.is_registered_operator(torch.relu)


def test_convolutions():
    x, weight = torch.randn(1, 4, 6, 6), torch.randn(8, 4, 3, 3)
    expected, one = F.conv2d(x, weight, padding=1), (1, 1)
    flags = (False, False, True, False)
    y = internals.convolution_with_flags(x, weight, None, one, one, one, False, (0, 0), 1, *flags)
    torch.testing.assert_close(y, expected)
