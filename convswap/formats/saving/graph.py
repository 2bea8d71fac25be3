"""A traced `forward` as the file holds it, and an ordinary module that interprets it.

The module is traced like any other when it is loaded, so the file needs to say nothing of how a
release fuses, folds or divides a graph.
"""

import inspect
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convswap.formats.saving import container, weights
from convswap.formats.saving.allowed import allowed_function, most_elements
from convswap.formats.saving.arguments import (
    Link,
    decode_argument,
    encode_argument,
    encode_structure,
)
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.structure import LITERALS, flatten
from convswap.frontend.capture.trace import Ref, Signature, Trace, leaves_in, map_argument
from convswap.support.errors import InputError
from convswap.support.torch_internals import child_table, write_count

# Names and words reach fx, which writes them into code.
_NAME_PART = re.compile(r"(?!__)[\w +:/,=()\[\]<>|-]{1,200}")
_WORD = re.compile(r"[\w ,.:>()-]{0,200}")
_DEEPEST_MODULE = 64
_REFUSED_KEYWORDS = ("out", "pin_memory", "generator")


def describe(trace: Trace, example: Example) -> container.Graph:
    """Raises `InputError` for a trace that a file cannot hold."""
    numbers = {id(tensor): number for number, tensor in enumerate(example.tensors)}
    inputs = iter(trace.signature.tensors(example.args, example.kwargs) or ())
    links: list[Link] = []
    calls: list[container.Call] = []

    def link(leaf: Any) -> Any:
        if isinstance(leaf, torch.device) and leaf == example.image.device:
            return Link("device", "model")
        return links[leaf.index] if isinstance(leaf, Ref) else leaf

    for step in trace.nodes[:-1]:
        if step.op == "placeholder":
            links.append(Link("value", numbers[id(next(inputs))]))
        elif step.op == "get_attr":
            links.append(Link("weight", step.target))
        else:
            args, kwargs = map_argument(link, (list(step.args), step.kwargs))
            name = f"torch.Tensor.{step.target}" if step.op == "call_method" else step.target
            allowed_function(name)
            if name == "torch._assert":  # a file holds only plain words
                args, kwargs = [args[0], "".join(_WORD.findall(str([*args, ""][1])))[:200]], {}
            links.append(Link("value", len(numbers) + len(calls)))
            keywords = {key: encode_argument(value) for key, value in kwargs.items()}
            calls.append(container.Call(name, encode_argument(args), keywords, step.scope))
    return container.Graph(
        parameters=trace.signature.positional,
        defaults={
            name: encode_argument(value)
            for name, value in trace.signature.defaults.items()
            if all(type(each) in LITERALS for each in flatten(value)[1].values())
        },
        steps=tuple(calls),
        result=[encode_structure(trace.result, map(link, trace.nodes[-1].args[0]))],
    )


class SavedModule(nn.Module):
    """Holds the tensors of one of the original's modules, under their names."""

    def _convswap_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Tracing names a convolution after the module whose method calls it."""
        return function(*args, **kwargs)


def rebuild(
    graphs: Sequence[container.Graph],
    loaded: weights.WeightTensors,
    probe: Example,
    calls: Sequence[Example],
) -> nn.Module:
    """The model without its class. It has run once on each call, within a bound on its sizes.

    The first graph whose guards hold serves a call.
    """
    steps = [step for graph in graphs for step in graph.steps]
    model = SavedModule()
    names = [name for weight, _ in loaded for name in weight.names]
    for path in (*(name.rpartition(".")[0] for name in names), *(s.layer for s in steps)):
        _submodule(model, path)
    for name in names:
        path, _, leaf = name.rpartition(".")
        _check_free(_submodule(model, path), leaf)
    weights.install(model, loaded, probe.image.device)
    forward = _Interpreter(model, graphs, probe, set(names))
    vars(model)["forward"] = forward
    tensors = [*model.parameters(), *model.buffers()]
    versions = list(map(write_count, tensors))
    for call in map(Example.copy, calls):
        # What a real network may need for inputs and weights of these sizes, with room to spare.
        limit = 2**26 + 512 * sum(map(Tensor.numel, call.tensors))
        limit += 4 * sum(tensor.numel() for _, tensor in loaded)
        with torch.no_grad():
            forward.run(call.args, call.kwargs, min(limit, 2**30))
        if versions != list(map(write_count, tensors)):
            raise InputError("its graph changes its weights")
    return model.eval()


def _submodule(model: nn.Module, path: str) -> nn.Module:
    parts = path.split(".") if path else []
    if len(parts) > _DEEPEST_MODULE:
        raise InputError("its modules are nested too deeply")
    for part in parts:
        if part not in child_table(model):
            _check_free(model, part)
            model.add_module(part, SavedModule())
        model = model.get_submodule(part)
    return model


def _check_free(module: nn.Module, name: str) -> None:
    if not _NAME_PART.fullmatch(name) or hasattr(module, name):
        raise InputError(f"{name[:80]!r} cannot name a module or a weight")


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


class _Interpreter:
    """The `forward` of a rebuilt model. Everything is checked here, once, before it runs."""

    def __init__(
        self,
        model: nn.Module,
        graphs: Sequence[container.Graph],
        probe: Example,
        weight_names: set[str],
    ) -> None:
        graph, *others = graphs
        self._others = [_Interpreter(model, [each], probe, weight_names) for each in others]
        self._model, self._weight_names = model, weight_names
        self._defaults = {name: decode_argument(value) for name, value in graph.defaults.items()}
        self._parameters = graph.parameters
        if not all(map(_is_identifier, (*graph.parameters, *graph.defaults))):
            raise InputError("a parameter of its forward has no valid name")
        if len(graph.result) != 1:
            raise InputError("its graph is malformed")
        self._signature = Signature.of(self, probe.args, probe.kwargs)
        numbers = {id(tensor): number for number, tensor in enumerate(probe.tensors)}
        self._numbers = [numbers[id(tensor)] for tensor in self._inputs(probe.args, probe.kwargs)]

        self._last_use: dict[int, int] = {}
        self._calls = []
        for number, call in enumerate(graph.steps, len(numbers)):
            allowed_function(call.operation)
            refused = any(call.kwargs.get(key) for key in _REFUSED_KEYWORDS)
            if refused or not all(map(_is_identifier, call.kwargs)):
                raise InputError(f"{call.operation} has a keyword that is not allowed")
            arguments = (
                decode_argument(call.args),
                {key: decode_argument(each) for key, each in call.kwargs.items()},
            )
            for leaf in leaves_in(arguments, object):
                self._check(leaf, number)
            self._calls.append((call.operation, call.layer, arguments))
        self._result_links, self._result = flatten(decode_argument(graph.result[0]), Link)
        for link in self._result_links:
            self._check(link, len(numbers) + len(graph.steps))

    def _check(self, leaf: Any, reader: int) -> None:
        if isinstance(leaf, str) and not _WORD.fullmatch(leaf):
            raise InputError(f"the text {leaf[:80]!r} is not allowed in an operation")
        if isinstance(leaf, Link) and isinstance(leaf.key, int):
            if not 0 <= leaf.key < reader:
                raise InputError(f"step {reader} reads the value {leaf.key}, which it cannot have")
            self._last_use[leaf.key] = reader
        if isinstance(leaf, Link) and leaf.kind == "weight" and leaf.key not in self._weight_names:
            raise InputError(f"its graph reads the weight {str(leaf.key)[:80]!r}, which is missing")

    @property
    def __signature__(self) -> inspect.Signature:
        kinds, parameters = inspect.Parameter, []
        for name in dict.fromkeys((*self._parameters, "*", *self._defaults)):
            default = self._defaults.get(name, kinds.empty)
            if name == "*":
                parameters.append(kinds("_args", kinds.VAR_POSITIONAL))
            elif name in self._parameters:
                parameters.append(kinds(name, kinds.POSITIONAL_OR_KEYWORD, default=default))
            else:
                parameters.append(kinds(name, kinds.KEYWORD_ONLY, default=default))
        parameters.append(kinds("_kwargs", kinds.VAR_KEYWORD))
        # A default that the file cannot hold may follow one that it can.
        return inspect.Signature(parameters, __validate_parameters__=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int | None = None) -> Any:
        """With a `limit` on the elements held, each result is bounded before it is allocated."""
        inputs = self._inputs(args, kwargs)
        for each in (self, *self._others):
            try:
                return each._run(inputs, limit)
            except Mismatch as mismatch:
                cause = str(mismatch)
        raise _needs_class(f"its graph does not hold for this input: {cause}")

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        tensors = self._signature.tensors(args, kwargs)
        if tensors is None:
            raise _needs_class("it was saved for other arguments than these")
        for tensor, saved in zip(tensors, self._signature.types, strict=True):
            if (tensor.dim(), tensor.dtype) != (saved.rank, saved.dtype):
                raise _needs_class(f"it was saved for {saved.rank}-D inputs in {saved.dtype}")
        return tensors

    def _run(self, inputs: list[Tensor], limit: int | None) -> Any:
        values: dict[Any, Any] = dict(zip(self._numbers, inputs, strict=True))

        def resolve(leaf: Any) -> Any:
            if not isinstance(leaf, Link):
                return leaf
            if leaf.kind == "weight":
                path, _, name = str(leaf.key).rpartition(".")
                return getattr(self._model.get_submodule(path), name)
            return values[leaf.key] if leaf.kind == "value" else inputs[0].device

        for number, (name, layer, arguments) in enumerate(self._calls, len(inputs)):
            args, kwargs = map_argument(resolve, arguments)
            caller: Any = self._model.get_submodule(layer)
            try:
                if limit is not None:
                    held = sum(tensor.numel() for tensor in leaves_in(values, Tensor))
                    if (needed := most_elements(name, args, kwargs) + held) > limit:
                        raise InputError(f"it declares an absurd size, of {needed} elements")
                values[number] = caller._convswap_call(allowed_function(name), args, kwargs)
            except Exception as error:
                if limit is None or isinstance(error, Mismatch):
                    raise
                cause = str(error).partition("\n")[0][:200]
                raise InputError(f"step {number}, {name}, cannot run: {cause}") from None
            for dead in [key for key in values if self._last_use.get(key, key) <= number]:
                del values[dead]
        return self._result.fill(map(resolve, self._result_links))


def _needs_class(problem: str) -> InputError:
    return InputError(
        f"this model was loaded without its class, and {problem}. "
        "convswap.load(path, model) takes whatever the class does"
    )
