"""Finds the largest modules whose `forward` can be traced. Those above them stay Python."""

import contextlib
import dis
import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from convswap.frontend.capture.caches import cached_tensors, find_caches, missing
from convswap.frontend.capture.copying import copy_model
from convswap.frontend.capture.flow import Flow
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import CONVOLUTIONS, pad_same
from convswap.frontend.capture.outside import OutsideState, is_library, noting_reads
from convswap.frontend.capture.recorder import (
    DEPENDS_ON_SIZE,
    FOREIGN_TENSOR,
    Recorder,
    Untraceable,
    place_in,
)
from convswap.frontend.capture.state import Randomness, Snapshot, has_hooks, named_tensors, trial
from convswap.frontend.capture.structure import flatten, map_tensors, unlabelled
from convswap.frontend.capture.symbols import Symbol
from convswap.frontend.capture.trace import Signature, Trace, image_sizes, short_name
from convswap.support.comparing import MODEL_TOLERANCE, scaled_error
from convswap.support.errors import InputError, first_line
from convswap.support.text import dimensions
from convswap.support.torch_internals import hook_tables

# What takes the place of other libraries' functions while tracing, by module and name.
_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    # timm computes SAME padding with Python's `max`, which no symbolic size survives.
    **{
        (f"timm.layers.{n}", "pad_same"): pad_same
        for n in ("conv2d_same", "std_conv", "pool2d_same")
    },
    # transformers then computes what it would otherwise take from an `lru_cache`.
    ("transformers.pytorch_utils", "is_torchdynamo_compiling"): lambda: True,
}
_PATCHING = threading.RLock()
_CHANGES_STATE = "it changes Python state or buffers as it runs"
_SIGNS_OF_A_CACHE = (_CHANGES_STATE, DEPENDS_ON_SIZE, FOREIGN_TENSOR)


@dataclass(frozen=True)
class Capture:
    traces: list[Trace]  # where several are of one module, the first that fits a call serves it
    # Why a module stays Python, by its name. The modules above it stay Python too.
    refusals: dict[str, str]

    @property
    def depends_on_size(self) -> bool:
        return any(why.startswith(DEPENDS_ON_SIZE) for why in self.refusals.values())

    @property
    def whole(self) -> Trace | None:
        return next((trace for trace in self.traces if not trace.path), None)

    def why_not_whole(self) -> list[str]:
        reasons = (self.refusals or {"": "it cannot be traced"}).items()
        return [f"{name or 'its forward'} stays Python, since {why}" for name, why in reasons]


class _Refusal(Exception):
    """Its arguments are a module's name, why it stays Python, and perhaps a file and line."""


def capture(model: nn.Module, example: Example, pins: bool = False) -> Capture:
    """Run `model`, which is in `eval()` mode, tracing each module at its first call.

    With `pins` only the whole model is traced, for the example's size alone.
    """
    # The end of the trial also takes the session's interceptors out of the model.
    with _PATCHING, _with_stand_ins(), trial(model):
        session = _Session(model, pins)
        run_or_explain(model, example)
    return Capture(session.traces, session.refusals)


def with_lazy_setup(model: nn.Module, example: Example) -> nn.Module:
    """`model`, or a copy that has been called once if a first call only sets it up.

    transformers installs hooks at the first call. Without them in place, they would be missed by
    tracing and come as a surprise to the returned model. `model` itself is never called.
    """

    def hooks() -> int:
        return sum(len(table) for each in called.modules() for table in hook_tables(each))

    called, randomness = copy_model(model, share_parameters=True), Randomness()
    try:
        with torch.no_grad():
            before, first = hooks(), run_or_explain(called, example)
            if hooks() == before:
                return model
            snapshot = Snapshot(called)
            repeats = same_result(run_or_explain(called, example), first)
            return called if repeats and not snapshot.changed() else model
    finally:
        randomness.restore()


def run_or_explain(model: nn.Module, example: Example) -> Any:
    try:
        return example.run(model)
    except Exception as error:
        shapes = ", ".join(map(dimensions, example.shapes))
        source = f" (from {example.source})" if example.source else ""
        cause = first_line(error)
        raise InputError(f"the model refuses an input of {shapes}{source}: {cause}") from error


class _Session:
    def __init__(self, model: nn.Module, pins: bool) -> None:
        self._model, self._pins = model, pins
        self.names = {id(module): path for path, module in model.named_modules()}
        self.traces: list[Trace] = []
        self.refusals: dict[str, str] = {}
        self._traced: dict[str, bool] = {}
        self._inside_trace = False
        for path, module in model.named_modules():
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and (module is model or (not pins and _may_convolve(module))):
                self._intercept(path, module)
        self._at_rest = Snapshot(model)

    def _intercept(self, path: str, module: nn.Module) -> None:
        forward = module.forward

        @functools.wraps(forward)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if self._inside_trace or self._traced.get(path) is False:
                return forward(*args, **kwargs)
            if path not in self._traced:
                try:
                    return self._trace(path, module, forward, args, kwargs)
                except _Refusal as refusal:
                    self._traced[path] = False
                    self._note(*refusal.args)
                return forward(*args, **kwargs)
            with self._covered():
                return forward(*args, **kwargs)

        vars(module)["forward"] = intercepted

    def _note(self, name: str, reason: str, place: str = "") -> None:
        function = _python_forward(self._model.get_submodule(name))
        if not place and function and not is_library(home := function.__module__ or ""):
            place = place_in(home, function.__code__, function.__code__.co_firstlineno)
        self.refusals.setdefault(name, f"{reason} ({place})" if place else reason)

    @contextlib.contextmanager
    def _covered(self) -> Iterator[None]:
        """The modules called inside belong to one trace, and need none of their own."""
        self._inside_trace = True
        try:
            yield
        finally:
            self._inside_trace = False

    def _trace(
        self, path: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        self._screen(module)
        if self._at_rest.changed(within=module):
            raise _Refusal(path, "the code around it changes its attributes")
        attempt = functools.partial(self._attempt, path, module, forward, args, kwargs)
        with self._covered():
            try:
                if self._pins:  # under a guard, a filled cache would pass for a constant
                    with trial(module):
                        trace, result = attempt(find_caches(module, forward, args, kwargs))
                    tensors = trace.signature.tensors(args, kwargs) or ()
                    trace = replace(trace, sizes=image_sizes(tensors))
                else:
                    trace, result = attempt()
            except _Refusal as refusal:
                # A graph fills no cache, and Python code around an inner module might read one.
                if path or self._pins or refusal.args[1] not in _SIGNS_OF_A_CACHE:
                    raise
                with trial(module):
                    if not (caches := find_caches(module, forward, args, kwargs)):
                        raise
                    try:
                        trace, result = attempt(caches)
                    except _Refusal:
                        raise refusal from None
        self._traced[path] = True
        if not path or any(short_name(node.target) in CONVOLUTIONS for node in trace.nodes):
            self.traces.append(trace)
        return result

    def _attempt(
        self,
        path: str,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        caches: tuple[str, ...] = (),
    ) -> tuple[Trace, Any]:
        """Trace one call, then make it again for real, which must give the same result.

        The traced call misses `caches` and must fill them anew. The real one must leave them alone.
        """
        snapshot, randomness = Snapshot(module, _outside_state(module)), Randomness()
        recorder = Recorder(module, self.names, cached_tensors(module, caches), self._pins)
        try:
            with missing(module, caches):
                trace, traced_leaves = _record(recorder, path, forward, args, kwargs)
                if not all(map(recorder.follows_from_sizes, cached_tensors(module, caches))):
                    raise _Refusal(path, _CHANGES_STATE)
            if snapshot.changed():
                raise _Refusal(path, _CHANGES_STATE)
            if randomness.changed():
                raise _Refusal(path, "it draws random numbers")
            snapshot.restore()
            if len(recorder.live) and (gc.collect(), len(recorder.live))[1]:
                raise _Refusal(path, "it keeps a tensor after it returns")
            if Flow(trace.graph()).writes_outside:
                raise _Refusal(path, "it writes into its input or its weights")
            with noting_reads(module) as reads:
                result = forward(*args, **kwargs)
            if caches and snapshot.changed():
                raise _Refusal(path, _CHANGES_STATE)
            if not same_result(trace.result.fill(iter(traced_leaves)), result):
                raise _Refusal(path, "it gives another result each time, or when traced")
        except _Refusal:
            snapshot.restore()
            randomness.restore()
            raise
        return replace(trace, caches=caches, outside=OutsideState(reads)), result

    def _screen(self, module: nn.Module) -> None:
        """Refuse what running would not reveal."""
        for each in module.modules():
            name = self.names.get(id(each), "")
            if each is not module and has_hooks(each):
                raise _Refusal(name, "it has hooks, so the modules around it stay Python")
            if each.training:
                raise _Refusal(name, "it stays in training mode after eval()")
            if (function := _python_forward(each)) and _rebinds_names(function.__code__):
                raise _Refusal(name, "it assigns to a global or nonlocal variable")


def _may_convolve(module: nn.Module) -> bool:
    others = (nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d)
    return any(tensor.dim() == 4 for _, tensor in named_tensors(module)) or any(
        isinstance(each, others) for each in module.modules()
    )


def _record(
    recorder: Recorder, path: str, forward: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Trace, list[Any]]:
    try:
        signature = Signature.of(forward, args, kwargs)
        if opaque := signature.arguments.opaque_types():
            raise _Refusal(path, f"it takes a {opaque[0]}")
        # Each argument gets its own copy, and placeholders go in the signature's order.
        args, kwargs = map_tensors(lambda tensor: unlabelled(tensor).detach(), (args, kwargs))
        copies = {id(t): recorder.placeholder(t) for t in signature.tensors(args, kwargs) or ()}
        args, kwargs = map_tensors(lambda tensor: copies[id(tensor)], (args, kwargs))
        before = _identities((args, kwargs))
        with recorder:
            result = forward(*args, **kwargs)
        if _identities((args, kwargs)) != before:
            raise _Refusal(path, "it changes a list or dict that it is given")
        leaves, structure = flatten(result, (Tensor, Symbol))
        if opaque := structure.opaque_types():
            raise _Refusal(path, f"it returns a {opaque[0]}")
        nodes = recorder.finish(leaves)
    except _Refusal:
        raise
    except (Untraceable, Exception) as error:
        cause = recorder.refusal or (path, f"tracing raised {type(error).__name__}")
        raise _Refusal(*cause) from None
    if recorder.refusal:  # a bare `except` in the model swallowed it
        raise _Refusal(*recorder.refusal)
    values = [leaf.value if isinstance(leaf, Symbol) else leaf.detach().clone() for leaf in leaves]
    return Trace(path, nodes, signature, structure), values


def _identities(arguments: Any) -> tuple[list[int], Any]:
    leaves, structure = flatten(arguments, (Tensor, Symbol))
    return [id(leaf) for leaf in leaves], structure


def same_result(actual: Any, expected: Any) -> bool:
    traced, structure = flatten(actual)
    real, real_structure = flatten(expected)
    return structure == real_structure and all(
        scaled_error(unlabelled(a), unlabelled(b)) <= _noise(b)
        for a, b in zip(traced, real, strict=True)
    )


def _noise(tensor: Tensor) -> float:
    """Attention takes another path under tracing, so rounding may differ."""
    rounding = 8 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
    return max(MODEL_TOLERANCE, rounding)


def _python_forward(module: nn.Module) -> Any:
    function = inspect.unwrap(module.forward)
    return function if hasattr(function, "__code__") else None


@functools.lru_cache(maxsize=1024)
def _rebinds_names(code: CodeType) -> bool:
    return any(
        each.opname == "STORE_GLOBAL"
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def _outside_state(module: nn.Module) -> list[Any]:
    """Global and enclosed containers that a `forward` names."""
    found: list[Any] = []
    functions = {f.__code__: f for f in map(_python_forward, module.modules()) if f is not None}
    for code, function in functions.items():
        found += [function.__globals__.get(name) for name in code.co_names]
        with contextlib.suppress(ValueError):  # a cell that is not assigned yet
            found += [cell.cell_contents for cell in function.__closure__ or ()]
    return [value for value in found if isinstance(value, list | dict | set)]


def _with_stand_ins() -> contextlib.ExitStack:
    patches = contextlib.ExitStack()
    for (module, name), function in _STAND_INS.items():
        if hasattr(home := sys.modules.get(module), name):
            patches.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, function)
    return patches
