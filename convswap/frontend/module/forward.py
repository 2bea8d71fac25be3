"""A rewritten graph standing in for a module's `forward`, which runs whenever the graph cannot."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.state import has_hooks
from convswap.frontend.capture.trace import Trace
from convswap.frontend.fusion.fuser import Fusion
from convswap.frontend.fusion.grouping import Stretch, schedule
from convswap.frontend.fusion.rewrite import rewrite
from convswap.frontend.module.watch import Reach, Watch
from convswap.ir.plan import RegionPlan
from convswap.ir.region import shape_of
from convswap.ir.spec import Shape
from convswap.runtime.runner import RegionRunner, SizeNotice
from convswap.support.errors import InputError
from convswap.support.torch_internals import GLOBAL_FORWARD_HOOKS, operations_are_intercepted

Plans = list[list[RegionPlan]]  # for each region, a plan for each input size


class RegionRun(NamedTuple):
    node: RegionNode
    shapes: tuple[Shape, ...]
    dtype: torch.dtype
    device: str


# While this holds a list, each region that runs is noted in it.
RUNS: ContextVar[list[RegionRun] | None] = ContextVar("runs", default=None)


class RegionNode(nn.Module):
    """A region in a rewritten graph."""

    def __init__(self, stretch: Stretch, runner: Any) -> None:
        super().__init__()
        self.region, self.channels_last, self.runner = stretch.region, stretch.channels_last, runner

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.runner(*inputs, channels_last=self.channels_last)
        if outputs is None:
            raise Mismatch(self._misfit(inputs))
        if (runs := RUNS.get()) is not None:
            first = inputs[0]
            runs.append(
                RegionRun(self, tuple(map(shape_of, inputs)), first.dtype, first.device.type)
            )
        return outputs

    def _misfit(self, inputs: tuple[Tensor, ...]) -> str:
        """Empty where the shapes fit: then the runner has given its own warning."""
        try:
            self.region.shapes([shape_of(tensor) for tensor in inputs])
        except ValueError as error:
            return str(error)
        return ""

    def extra_repr(self) -> str:
        return ", ".join(conv.name for conv in self.region.convs.values())


@dataclass(frozen=True)
class _Review:
    """What was true when the module was last looked at. Replaced whole, so threads need no lock."""

    watch: Watch
    outdated: bool
    program: fx.GraphModule | None


class Notices:
    """The warnings that the graphs of one model give, each once between them."""

    def __init__(self) -> None:
        self.sizes = SizeNotice()
        self._given = False

    def give(self, name: str, cause: str) -> None:
        if not self._given:
            self._given = True
            message = f"convswap: {name} runs in plain PyTorch for this call, because {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class StandIn:
    """A callable that takes the place of `__wrapped__`, for `inspect` and torch's exporters too."""

    __wrapped__: Any

    @property
    def __code__(self) -> CodeType:
        return self.__wrapped__.__code__


class Graph(StandIn):
    """Installed as `module.forward`, so that the module's own hooks still run around it."""

    def __init__(self, module: nn.Module, trace: Trace, plans: Plans, notices: Notices) -> None:
        self.module, self.trace, self.plans = module, trace, plans
        self._own_forward = vars(module).get("forward")
        self._notices = notices
        self._review: _Review | None = None
        self._traced_settings: Any = None
        # A parent's code, or a hook, holds the module from the start.
        self._reach = Reach.MODULES if trace.path or has_hooks(module) else Reach.NOTHING
        self._original_ran = False  # and may have changed anything

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self._own_forward is not None:
            vars(self.module)["forward"] = self._own_forward

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original `forward`."""
        return self._own_forward or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cause = ""
        if not operations_are_intercepted() and self.plans and not self.module.training:
            runs = RUNS.get()
            already = len(runs or ())
            try:
                if (leaves := self._run(args, kwargs)) is not None:
                    return self.trace.result.fill(iter(leaves))
            except Mismatch as mismatch:
                cause = str(mismatch)
                if runs:
                    del runs[already:]
        try:
            result = self.__wrapped__(*args, **kwargs)
        finally:
            self._original_ran = True
        if cause:
            self._warn(cause)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        """None where the original is meant to run; `Mismatch` where that may come as a surprise."""
        signature = self.trace.signature
        tensors = signature.tensors(args, kwargs)
        if tensors is None:
            raise Mismatch("its arguments differ from the example's")
        grad = torch.is_grad_enabled()
        for tensor, traced in zip(tensors, signature.types, strict=True):
            if not _ordinary(tensor) or (grad and tensor.requires_grad):
                return None
            if (tensor.dim(), tensor.dtype, tensor.device) != traced:
                raise Mismatch("an input's rank, dtype or device differs from the example's")
        review = self.review()
        if review.watch.training:
            return None
        if review.program is None:
            changed = "its modules or attributes have changed since it was optimised"
            raise Mismatch(changed if review.outdated else "hooks have been added to it")
        try:
            if not grad:
                return review.program.forward(*tensors)
            with torch.no_grad():
                return review.program.forward(*tensors)
        except RuntimeError as error:
            if "view size is not compatible" in str(error):
                raise Mismatch("a view relies on a layout that the example did not show") from None
            raise

    def review(self) -> _Review:
        """Catch up with changes to the module. New weights are packed again, on the same plans."""
        last = self._review
        if any(GLOBAL_FORWARD_HOOKS):  # they are handed every module
            self.expose(Reach.MODULES)
        if last is not None and not last.watch.stale(
            Reach.MODULES if self._original_ran else self._reach
        ):
            self._original_ran = False
            return last
        watch = Watch(self.module)
        if self._traced_settings is None:
            self._traced_settings = watch.settings
        outdated = watch.settings != self._traced_settings
        if outdated or watch.hooked or watch.training or not self.plans:
            program = None
        elif last is not None and last.program is not None and watch.same_weights(last.watch):
            program = last.program
        else:
            program = self._build()
        self._review = review = _Review(watch, outdated, program)
        return review

    def expose(self, reach: Reach) -> None:
        self._reach = max(self._reach, reach)

    def forget(self) -> None:
        """Look at the module afresh at the next call: its weights may have changed unnoticed."""
        self._review = None

    def _build(self) -> fx.GraphModule:
        fusion = Fusion(self.trace, self.module)
        order = schedule(fusion)
        if sum(isinstance(item, Stretch) for item in order) != len(self.plans):
            raise InputError(f"the plan does not fit the graph of {self.trace.path or 'the model'}")
        return rewrite(order, fusion.flow, self.module, self._region_node)

    def _region_node(self, index: int, stretch: Stretch) -> nn.Module:
        region, plans = stretch.region, self.plans[index]
        if any(not set(plan.choices) <= set(region.convs) for plan in plans):
            raise InputError("the plan names convolutions that its region does not have")
        return RegionNode(stretch, RegionRunner(region, plans, self._notices.sizes))

    def _warn(self, cause: str) -> None:
        self._notices.give(self.trace.path or "the model", cause)

    def __getstate__(self) -> dict[str, Any]:
        settings = "outdated" if self.review().outdated else None
        return {**vars(self), "_review": None, "_traced_settings": settings}


def _ordinary(tensor: Tensor) -> bool:
    """Whether kernels can take it. Others are not worth a warning."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
    )
