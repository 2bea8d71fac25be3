"""What a caller is told when a call misses the fast path."""

import copy

import pytest
import torch

from tests.cases.graphs import (
    CHANNELS,
    Net,
    assert_behaves,
    assert_falls_back,
    block,
    forced,
    image,
    no_warnings,
    randomised,
)


def test_a_change_is_named_before_the_arguments_that_come_with_it():
    model = randomised(Net(lambda m, x, augment=False: m.body(x), body=block()))
    fast = forced(model)
    with pytest.warns(RuntimeWarning, match="differ from the example's, in augment"):
        fast(image(), augment=False)
    del fast.body[1]
    with pytest.warns(RuntimeWarning, match=r"fast path is lost.*fuse\(\)"):
        fast(image(), augment=False)


def test_a_call_that_goes_around_forward_warns_once_with_the_remedy(fast, model):
    with no_warnings():
        fast(image().requires_grad_())
        fast.fc(torch.ones(CHANNELS))
        copy.deepcopy(fast).train().stem(image())
    with pytest.warns(RuntimeWarning, match=r"stem\.0 runs in plain.*by itself") as caught:
        assert_falls_back(fast.stem, model.stem, image())
        assert_falls_back(fast.body, model.body, image())
    assert len(caught) == 1
    with no_warnings():
        assert_behaves(fast, model, image())
        assert_behaves(forced(fast.stem), model.stem, image())
