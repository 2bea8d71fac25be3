"""A fast forward pass whose gradients come from running the original again on the way back."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from convswap.support.torch_internals import autocast_disabled, storage_id

# From flat arguments to flat results. Either may hold other things than tensors.
FlatFunction = Callable[..., Sequence[Any]]


def differentiable_outputs(arguments: Sequence[Any], outputs: Sequence[Any]) -> list[bool] | None:
    """Which of the original's outputs have gradients. None if they cannot be recomputed.

    Autograd could not follow a write into one of two tensors that share their memory.
    """
    differentiable = [isinstance(y, Tensor) and y.requires_grad for y in outputs]
    holders = Counter(map(storage_id, _dense([*arguments, *outputs])))
    shared = any(holders[storage_id(y)] > 1 for y in _dense(compress(outputs, differentiable)))
    return None if shared else differentiable


def with_gradients(
    fast: FlatFunction, original: FlatFunction, differentiable: list[bool], *arguments: Any
) -> Sequence[Any]:
    """The results of `fast`. `arguments` include every weight."""
    return _Recomputed.apply(fast, original, differentiable, *arguments)


def detached(outputs: Sequence[Any]) -> tuple[Any, ...]:
    """Autograd forbids writing into a view that was made while it was not looking."""
    return tuple(y.detach() if isinstance(y, Tensor) else y for y in outputs)


def _dense(values: Iterable[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor) and each.layout is torch.strided]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fast: Any, original: Any, differentiable: list[bool], *arguments: Any
    ) -> Any:
        ctx.original, ctx.differentiable = original, differentiable
        # Autograd refuses to save a tensor that was made in inference mode.
        saved = [a if isinstance(a, Tensor) and not a.is_inference() else None for a in arguments]
        ctx.others = [a if each is None else None for a, each in zip(arguments, saved, strict=True)]
        ctx.save_for_backward(*saved)
        outputs = detached(fast(*arguments))
        pairs = zip(outputs, differentiable, strict=True)
        ctx.mark_non_differentiable(*(y for y, has in pairs if isinstance(y, Tensor) and not has))
        ctx.set_materialize_grads(False)  # an output that no loss uses gives no gradient, not zeros
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        needs = ctx.needs_input_grad[3:]
        used = [has and g is not None for has, g in zip(ctx.differentiable, upstream, strict=True)]
        with torch.enable_grad(), autocast_disabled():
            # A view for each place, so that a tensor passed twice is not counted twice.
            saved = zip(ctx.saved_tensors, ctx.others, needs, strict=True)
            arguments = [
                other if tensor is None else tensor.view_as(tensor) if needed else tensor
                for tensor, other, needed in saved
            ]
            outputs = ctx.original(*arguments)
        found = iter(
            torch.autograd.grad(
                list(compress(outputs, used)),
                list(compress(arguments, needs)),
                list(compress(upstream, used)),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, None, None, *(next(found) if needed else None for needed in needs)
