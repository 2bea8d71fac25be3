"""Keeping a pruned model's zeros through the caller's own training loop."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from convswap.support.errors import InputError

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@contextmanager
def keep_zeros(model: nn.Module) -> Iterator[None]:
    """Inside, the convolution weights that are zero on entry stay zero, whatever trains them.

    Their gradients are zero, and they are reset after every optimiser step and on leaving. The
    modules are not touched, so `model` may be an optimised one, and may be copied or saved inside.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"keep_zeros takes a torch.nn.Module, got {type(model).__name__}")
    held = {id(weight): _Zeros(weight) for weight in _sparse_weights(model)}
    if not held:
        # The caller's frame is beyond contextmanager's.
        warnings.warn("keep_zeros: no convolution weight of this model is zero", stacklevel=3)

    def after_step(optimizer: Optimizer, *_: Any) -> None:
        # Only its own weights: another model's may be needed, unwritten, for a backward pass.
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if id(weight) in held:
                    held[id(weight)].reset()

    with ExitStack() as cleanup:
        cleanup.enter_context(register_optimizer_step_post_hook(after_step))
        for zeros in held.values():
            cleanup.enter_context(zeros.mask_gradients())
            cleanup.callback(zeros.reset)
        yield


def _sparse_weights(model: nn.Module) -> Iterator[Tensor]:
    """A masked or normalised convolution keeps its zeros in a parameter of another name."""
    for name, module in model.named_modules():
        for weight in module.parameters() if isinstance(module, _CONVOLUTIONS) else ():
            if nn.parameter.is_lazy(weight) or weight.is_meta:
                raise InputError(f"convolution {name!r} has no weights yet; load them first")
            if weight.dim() > 2 and not weight.all():
                yield weight


class _Zeros:
    """Where one weight is zero."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._mask = weight, weight.detach() == 0

    def reset(self) -> None:
        with torch.no_grad():
            self._weight.masked_fill_(self._mask_beside(self._weight), 0)

    def mask_gradients(self) -> RemovableHandle:
        """So that clipping, line searches and hand-written updates see only the survivors."""

        @unserializable_hook
        def masked(gradient: Tensor) -> Tensor:
            return gradient.masked_fill(self._mask_beside(gradient), 0)

        # A frozen weight takes no hook, but may be thawed later.
        trainable = self._weight.requires_grad
        handle = self._weight.requires_grad_().register_hook(masked)
        self._weight.requires_grad_(trainable)
        return handle

    def _mask_beside(self, tensor: Tensor) -> Tensor:
        self._mask = self._mask.to(tensor.device)  # the model may have moved
        return self._mask
