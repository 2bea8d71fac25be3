"""A rewritten graph standing in for a module's `forward`, which runs whenever the graph cannot."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from convswap.backends.cpu.launch import fork_safe_torch
from convswap.frontend.capture.copying import copy_model
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.state import derived_weight, has_hooks
from convswap.frontend.capture.structure import PLAIN_TENSORS, flatten, map_tensors
from convswap.frontend.capture.trace import Trace, image_sizes
from convswap.frontend.fusion.fuser import Fusion, PlacedRegion, placed_regions, rewrite, schedule
from convswap.frontend.module.gradients import differentiable_outputs, with_gradients
from convswap.frontend.module.grids import remembering_grids
from convswap.frontend.module.stand_in import INSIDE_GRAPH, Forward, run_labelled, without_stand_ins
from convswap.frontend.module.watch import Calibrated, Reach, Watch
from convswap.ir.plan import RegionPlan
from convswap.ir.region import Region
from convswap.ir.spec import Shape, shape_of
from convswap.runtime.notices import Notices
from convswap.runtime.runner import RegionRunner
from convswap.support.errors import InputError
from convswap.support.torch_internals import (
    GLOBAL_HOOKS,
    buffer_table,
    forward_pre_hooks,
    is_view,
    operations_are_intercepted,
    parameter_table,
)

Plans = list[list[RegionPlan]]  # for each region, a plan for each input size

_ORIGINAL = object()
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_OUTSIDE = (
    "a global, a class attribute or an environment variable that it reads has changed since it "
    "was optimised. The fast path is lost until that is undone, or it is optimised again"
)
_OUTDATED = (
    "its modules or attributes have changed since it was optimised. The fast path is lost until "
    "that is undone, so make such changes first and optimise last. Ultralytics' predict calls "
    "fuse(): give optimize the YOLO object itself"
)


class RegionRun(NamedTuple):
    node: RegionNode
    shapes: tuple[Shape, ...]
    dtype: torch.dtype
    device: str


# While this holds a list, each region that runs is noted in it.
RUNS: ContextVar[list[RegionRun] | None] = ContextVar("runs", default=None)


class RegionNode(nn.Module):
    """A region in a rewritten graph."""

    def __init__(self, placed: PlacedRegion, runner: Any) -> None:
        super().__init__()
        self.region, self.channels_last, self.runner = placed.region, placed.channels_last, runner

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
        if len(batches := sorted({len(tensor) for tensor in inputs})) > 1:
            sizes = " and ".join(map(str, batches))
            return f"batches of {sizes} images meet in it, where the example's were of one size"
        try:
            self.region.shapes([shape_of(tensor) for tensor in inputs])
        except ValueError as error:
            return str(error)
        return ""

    def extra_repr(self) -> str:
        return ", ".join(conv.name for conv in self.region.convs.values())


@dataclass
class TorchRunner:
    """Stands in for a region's runtime. `compute` takes every value's shape, and the inputs."""

    region: Region
    compute: Callable[[list[Shape], Sequence[Tensor]], Sequence[Tensor]] | None = None

    def __call__(self, *inputs: Tensor, channels_last: bool) -> tuple[Tensor, ...] | None:
        if any(x.dim() != 4 or not x.numel() for x in inputs):
            return None
        try:
            shapes = self.region.shapes([*map(shape_of, inputs)])
        except InputError:
            return None
        outputs = self.compute(shapes, inputs) if self.compute else self.region.reference(*inputs)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return tuple(y.contiguous(memory_format=layout) for y in outputs)


@dataclass(frozen=True)
class _Review:
    """What was true when the module was last looked at. Replaced whole, so threads need no lock."""

    watch: Watch
    outdated: bool
    program: fx.GraphModule | None
    # The weights of int8 layers whose ranges no longer hold, as an earlier weight has changed.
    uncalibrated: frozenset[str] = frozenset()


class Graph(Forward):
    """A rewritten trace in the place of its module's `forward`."""

    in_lossy_model = False
    calibration: Calibrated | None = None  # where the model has int8 layers

    def __init__(self, module: nn.Module, trace: Trace, plans: Plans, notices: Notices) -> None:
        super().__init__(module)
        self.trace, self.plans, self._notices = trace, plans, notices
        self._review: _Review | None = None
        self._traced_settings: Any = None
        self._result_classes: dict[tuple[type, ...], list[type] | None] = {}
        # A parent's code, or a hook, holds the module from the start.
        self._reach = Reach.MODULES if trace.path or has_hooks(module) else Reach.NOTHING
        self._original_ran = False  # and may have changed anything
        # Which outputs have gradients, by which inputs and weights do.
        self._differentiable: dict[tuple[bool, ...], list[bool] | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cause = ""
        if not operations_are_intercepted() and self.plans and not self.module.training:
            runs = RUNS.get()
            already = len(runs or ())
            try:
                if (result := self._run(args, kwargs)) is not _ORIGINAL:
                    return result
            except Mismatch as mismatch:
                cause = str(mismatch)
                if runs:
                    del runs[already:]
        result = self.original(*args, **kwargs)
        # A trace for one size hands other calls on to the general ones, which give the warnings.
        if cause and (cause in (_OUTDATED, _OUTSIDE) or not self.trace.sizes):
            self._warn(cause)
        return result

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module's own `forward`."""
        # Dynamo cannot follow a context variable.
        token = None if operations_are_intercepted() else INSIDE_GRAPH.set(True)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._original_ran = True
            if token is not None:
                INSIDE_GRAPH.reset(token)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`_ORIGINAL` where that is meant to run; `Mismatch` where it may come as a surprise."""
        signature = self.trace.signature
        tensors = signature.tensors(args, kwargs)
        if tensors is None:
            if self.review().outdated:  # which matching arguments would not mend
                raise Mismatch(_OUTDATED)
            names = ", ".join(signature.differing(args, kwargs))
            raise Mismatch(f"its arguments differ from the example's, in {names}")
        if self.trace.sizes and image_sizes(tensors) != self.trace.sizes:
            return _ORIGINAL
        plain = True
        for tensor, traced in zip(tensors, signature.types, strict=True):
            if not _dense(tensor):
                return _ORIGINAL
            if (tensor.dim(), tensor.dtype, tensor.device) != traced:
                raise Mismatch("an input's rank, dtype or device differs from the example's")
            plain &= type(tensor) in PLAIN_TENSORS
        review = self.review()
        if review.watch.training:
            return _ORIGINAL
        if review.program is None:
            raise Mismatch(_OUTDATED if review.outdated else "hooks have been added to it")
        if self.trace.outside.changed():
            raise Mismatch(_OUTSIDE)
        if plain and not torch.is_grad_enabled():
            return self._execute(review.program, tensors)
        execute = partial(self._with_gradients, review, (args, kwargs))
        if plain:
            return execute(tensors)
        original = partial(self.original, *args, **kwargs)
        return run_labelled(self._result_classes, tensors, execute, original)

    def _with_gradients(self, review: _Review, call: Any, tensors: list[Tensor]) -> Any:
        """Its results have gradients wherever the original's would."""
        program, weights = review.program, review.watch.weights
        assert program is not None
        arguments = [*tensors, *weights.values()]
        needs = tuple(map(_REQUIRES_GRAD, arguments))
        if not torch.is_grad_enabled() or not any(needs):
            return self._execute(program, tensors)
        if review.watch.hooked_backward:
            raise Mismatch("it has backward hooks, and gradients are on")

        def original(*given: Tensor) -> list[Tensor]:
            """On a copy, since the module may have changed by the time of the backward pass."""
            places = map(id, self.trace.signature.tensors(*call) or ())
            inputs = dict(zip(places, given, strict=False))
            args, kwargs = map_tensors(lambda tensor: inputs[id(tensor)], call)
            twin = self._twin(dict(zip(weights, given[len(tensors) :], strict=True)))
            return flatten(twin.forward(*args, **kwargs))[0]

        if needs not in self._differentiable:
            with fork_safe_torch():
                self._differentiable[needs] = differentiable_outputs(
                    arguments, original(*arguments)
                )
        if (differentiable := self._differentiable[needs]) is None:
            return self.original(*call[0], **call[1])
        if not any(differentiable):
            return self._execute(program, tensors)
        structures = []

        def fast(*_: Tensor) -> list[Tensor]:
            outputs, structure = flatten(self._execute(program, tensors))
            structures.append(structure)
            return outputs

        outputs = with_gradients(fast, original, differentiable, *arguments)
        return structures[0].fill(iter(outputs))

    def _twin(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """A plain `eval()` copy of the module that computes with these very tensors."""
        unused = (self.trace, self.plans, self.calibration)
        twin = without_stand_ins(copy_model(self.module, share_parameters=True, shared=unused))
        for name, tensor in weights.items():
            path, _, leaf = name.rpartition(".")
            owner = twin.get_submodule(path)
            tables = (parameter_table(owner), buffer_table(owner))
            next((table for table in tables if leaf in table), vars(owner))[leaf] = tensor
        for hook in filter(derived_weight, forward_pre_hooks(twin).values()):
            hook(twin, ())
        return twin

    def _execute(self, program: fx.GraphModule, tensors: list[Tensor]) -> Any:
        try:
            if not torch.is_grad_enabled():
                return self.trace.result.fill(iter(program.forward(*tensors)))
            with torch.no_grad():
                return editable(self.trace.result.fill(iter(program.forward(*tensors))), tensors)
        except RuntimeError as error:
            if "view size is not compatible" in str(error):
                raise Mismatch("a view relies on a layout that the example did not show") from None
            raise

    def review(self, *, thoroughly: bool = False) -> _Review:
        """Catch up with changes to the module. New weights are packed again, on the same plans.

        `thoroughly` compares every value, and so finds a write into part of a weight.
        """
        last = self._review
        if any(GLOBAL_HOOKS):  # they are handed every module
            self.expose(Reach.MODULES)
        reach = Reach.MODULES if self._original_ran else self._reach
        if last is not None and not thoroughly and not last.watch.stale(reach):
            self._original_ran = False
            return last
        watch = Watch(self.module, self.trace.caches)
        if self._traced_settings is None:
            self._traced_settings = watch.settings
        outdated = watch.settings != self._traced_settings
        calibration = None if outdated else self.calibration
        uncalibrated = calibration.lost(self.trace) if calibration else frozenset[str]()
        packed = last if last and last.program and last.uncalibrated == uncalibrated else None
        if outdated or watch.hooked or watch.training or not self.plans:
            program = None
        elif packed and watch.same_weights(packed.watch):
            program = packed.program
        else:
            program = remembering_grids(self._build(uncalibrated), self.trace)
        self._review = review = _Review(watch, outdated, program, uncalibrated)
        self._note_values(self._reach)
        return review

    @property
    def reachable(self) -> bool:
        """Whether other code can have changed the module."""
        return bool(self._reach or self._original_ran)

    def expose(self, reach: Reach) -> None:
        self._note_values(reach)
        self._reach = max(self._reach, reach)

    def _note_values(self, reach: Reach) -> None:
        """While nothing can reach the weights, a pass over them all would be wasted."""
        if reach and (review := self._review) and review.program is not None:
            _ = review.watch.checksums

    def forget(self) -> None:
        """Look at the module afresh at the next call: its weights may have changed unnoticed."""
        self._review = None
        if self.calibration:
            self.calibration.forget()

    def planned_regions(self) -> list[tuple[Region, list[RegionPlan]]]:
        """Each region with its plan for each size, unless the trace is outdated."""
        if not self.plans or self.review().outdated:
            return []
        regions = (each.region for each in placed_regions(Fusion(self.trace, self.module)))
        return list(zip(regions, self.plans, strict=True))

    def _build(self, uncalibrated: frozenset[str]) -> fx.GraphModule:
        fusion = Fusion(self.trace, self.module)
        order = schedule(fusion)
        if sum(isinstance(item, PlacedRegion) for item in order) != len(self.plans):
            raise InputError(f"the plan does not fit the graph of {self.trace.path or 'the model'}")
        return rewrite(order, fusion.flow, self.module, partial(self._region_node, uncalibrated))

    def _region_node(self, lost: frozenset[str], index: int, placed: PlacedRegion) -> nn.Module:
        region, plans = placed.region, self.plans[index]
        if any(not set(plan.choices) <= set(region.convs) for plan in plans):
            raise InputError("the plan names convolutions that its region does not have")
        in_float = {value for value, conv in region.convs.items() if conv.weight_name in lost}
        runner = RegionRunner(region, plans, self._notices, self.in_lossy_model, in_float)
        return RegionNode(placed, runner)

    def _warn(self, cause: str) -> None:
        name = self.trace.path or "the model"
        kind = cause if cause in (_OUTDATED, _OUTSIDE) else "call"
        self._notices.give(kind, f"convswap: {name} runs in plain PyTorch, because {cause}")

    def __getstate__(self) -> dict[str, Any]:
        settings = "outdated" if self.review().outdated else None
        # Local classes cannot be pickled.
        return {**vars(self), "_review": None, "_traced_settings": settings, "_result_classes": {}}


def editable(result: Any, arguments: Any) -> Any:
    """Autograd forbids writing into a view that was made while it was not looking."""
    tensors, structure = flatten(result)
    if not any(map(is_view, tensors)):
        return result
    given = set(map(id, flatten(arguments)[0]))
    detached = {id(y): y.detach() for y in tensors if is_view(y) and id(y) not in given}
    return structure.fill(detached.get(id(y), y) for y in tensors)


def _dense(tensor: Tensor) -> bool:
    """Whether kernels can take its values. Others are not worth a warning."""
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0
