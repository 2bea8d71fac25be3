import copy
import io
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations

import convswap
from convswap.frontend.module.wrapper import implementations
from convswap.support.errors import InputError
from tests.cases.pruning import Net, convs, images, zero_share


def sparse_net():
    model = Net(blocks=1)
    for conv in convs(model):
        conv.weight.data *= torch.rand_like(conv.weight) > 0.6
    return model.train()


def masks(model):
    return torch.cat([conv.weight.flatten() == 0 for conv in convs(model)])


def step(model, optimizer):
    x = images(4)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)


class Noisy(optim.SGD):
    """Moves weights that have no gradient, as Langevin dynamics and orthogonalised updates do."""

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn_like(weight)


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
        partial(optim.AdamW, weight_decay=0.1),
        partial(optim.Adam, fused=True),
        partial(optim.LBFGS, lr=0.1, max_iter=2),
        Noisy,
    ],
)
def test_zeros_survive_every_step_even_with_earlier_momentum(make):
    model = sparse_net()
    sparse, expected = copy.deepcopy(model.state_dict()), masks(model)
    optimizer = make(model.parameters())
    step(model, optimizer)
    model.load_state_dict(sparse)
    with convswap.keep_zeros(model):
        for _ in range(3):
            step(model, optimizer)
            assert masks(model).equal(expected)
    assert not model.stem[0].weight.equal(sparse["stem.0.weight"])


def test_a_hand_written_update_of_a_thawed_model_keeps_them():
    model = sparse_net().requires_grad_(False)
    expected = masks(model)
    with convswap.keep_zeros(model):
        assert not any(weight.requires_grad for weight in model.parameters())
        model.requires_grad_().double()(images(4).double()).square().mean().backward()
        for weight in model.parameters():
            weight.data -= weight.grad
        assert masks(model).equal(expected)


def test_nothing_is_left_behind_even_after_an_error():
    model = sparse_net()
    keys, expected = list(model.state_dict()), masks(model)
    with pytest.raises(KeyboardInterrupt), convswap.keep_zeros(model):
        assert list(model.state_dict()) == keys
        with warnings.catch_warnings(action="error"):
            torch.save(model, io.BytesIO())
        model.stem[0].weight.data += 1
        raise KeyboardInterrupt
    assert masks(model).equal(expected) and list(model.state_dict()) == keys
    step(model, optim.SGD(model.parameters(), lr=0.1))
    assert zero_share(model) < 0.2


def test_a_normalised_weight_keeps_its_zeros():
    model = sparse_net()
    parametrizations.weight_norm(model.blocks[0].first[0])
    expected = masks(model)
    with convswap.keep_zeros(model):
        step(model, optim.Adam(model.parameters()))
    assert masks(model).equal(expected)


def test_another_models_step_does_not_spoil_a_pending_backward_pass():
    model, critic = sparse_net(), Net(blocks=1)
    with convswap.keep_zeros(model):
        loss = model(images(4)).sum()
        step(critic, optim.SGD(critic.parameters()))
        loss.backward()
    assert model.stem[0].weight.grad.any()


def test_an_optimised_model_runs_its_sparse_kernels_on_the_trained_weights():
    plain, x = sparse_net().eval(), images(2)
    fast = convswap.optimize(plain, x, force="ellr")
    before, optimizer = fast(x), optim.AdamW(fast.parameters(), lr=0.01)
    with convswap.keep_zeros(fast):
        for _ in range(2):
            step(fast.train(), optimizer)
            assert {name for _, name in implementations(fast.eval(), x)} == {"ellr"}
    assert masks(fast).equal(masks(plain))
    plain.load_state_dict(fast.state_dict())
    torch.testing.assert_close(fast(x), plain(x), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(fast(x), before, atol=1e-2)


def test_mistakes_are_named():
    with pytest.warns(UserWarning, match="no convolution weight"), convswap.keep_zeros(Net()):
        pass
    for mistake, cause in ((Net().state_dict(), "Module"), (nn.LazyConv2d(1, 1), "no weights")):
        with pytest.raises(InputError, match=cause), convswap.keep_zeros(mistake):
            pass
