"""Inputs whose class is not `Tensor` itself."""

import pytest
import torch
from torchvision import tv_tensors

from tests.cases.graphs import (
    Net,
    assert_behaves,
    assert_same,
    block,
    forced,
    image,
    no_warnings,
    ran,
)


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is torch.conv2d else result


@pytest.mark.parametrize("label", [tv_tensors.Image, lambda x: x.as_subclass(Tagged)])
def test_a_subclass_that_only_labels_is_fast(fast, model, label):
    for each in (fast, forced(model, label(image()))):
        for _ in range(2):
            x = label(image())
            with no_warnings():
                assert ran(each, x) == ["shift", "shift"]
                assert_same(result := each(x), model(x))
            assert type(result) is type(model(x))
        assert_behaves(each, model, image())


def test_a_subclass_with_behaviour_or_data_runs_the_original_and_warns_once(model):
    annotated = image().as_subclass(Tagged)
    annotated.gain = 2
    for x in (image().as_subclass(Doubling), annotated):
        fast = forced(model)
        with pytest.warns(RuntimeWarning, match="as_subclass") as caught:
            assert_same(fast(x), model(x))
            assert ran(fast, x) == []
        assert len(caught) == 1


def test_a_model_that_looks_at_the_class_is_obeyed():
    model = Net(lambda m, x: m.body(x / 255 if isinstance(x, Tagged) else x), body=block()).eval()
    fast, x = forced(model), image().as_subclass(Tagged)
    with pytest.warns(RuntimeWarning, match="treats a Tagged otherwise"):
        for _ in range(2):
            assert_same(fast(x), model(x))
