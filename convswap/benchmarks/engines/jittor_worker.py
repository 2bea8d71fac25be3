"""Runs an ONNX classifier in Jittor, as a script: `jittor_worker.py MODEL.onnx`.

Standard input and output carry pickles between this process and the one that started it. An array
becomes the input, None runs the model, and each is answered by outputs or by a failure's text.
It imports nothing of convswap, since Jittor replaces parts of the process that loads it.
"""

import os
import pickle
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn


def import_offline() -> Any:
    """Jittor fetches oneDNN, and CUDA where there is a driver, when it is imported."""

    def refuse(url: str, *args: object, **kwargs: object) -> NoReturn:
        raise OSError(f"Jittor asked to download {url}; convswap does not let it")

    urllib.request.urlretrieve = urllib.request.urlopen = refuse  # type: ignore[assignment]
    os.environ.update(nvcc_path="", use_mpi="0", log_silent="1", FIX_TORCH_ERROR="0")
    import jittor_utils

    fetched = Path(jittor_utils.home()).glob(".cache/jittor/mkl/dnnl*/lib/libmkldnn.*")
    os.environ.setdefault("use_mkl", "1" if any(fetched) else "0")
    import jittor

    return jittor


def operations(jt: Any) -> dict[str, Callable[..., Any]]:
    """Jittor's form of each ONNX operation: inputs by position, attributes by name."""

    def symmetric(pads: list[int]) -> tuple[int, ...]:
        if pads[:2] != pads[2:]:
            raise ValueError("Jittor has no asymmetric padding")
        return tuple(pads[:2])

    def conv(x: Any, weight: Any, bias: Any = None, **given: Any) -> Any:
        strides, dilations = tuple(given["strides"]), tuple(given["dilations"])
        padding = symmetric(given["pads"])
        return jt.nn.conv2d(x, weight, bias, strides, padding, dilations, given["group"])

    def pool(kind: str) -> Callable[..., Any]:
        return lambda x, kernel_shape, strides, pads=(0, 0, 0, 0), **given: jt.nn.Pool(
            tuple(kernel_shape),
            tuple(strides),
            symmetric(pads),
            ceil_mode=bool(given.get("ceil_mode")),
            count_include_pad=bool(given.get("count_include_pad")),
            op=kind,
        )(x)

    def average(x: Any, **given: Any) -> Any:
        # An adaptive pool that keeps its size exports as this, and Jittor has no use for it.
        trivial = given["kernel_shape"] == given["strides"] == [1, 1]
        return x if trivial else pool("mean")(x, **given)

    def normalise(x: Any, *constants: Any, epsilon: float, **_: Any) -> Any:
        weight, bias, mean, variance = (each.reshape(1, -1, 1, 1) for each in constants)
        return (x - mean) * (weight / jt.sqrt(variance + epsilon)) + bias

    return {
        "Add": jt.add,
        "AveragePool": average,
        "BatchNormalization": normalise,
        "Clip": lambda x, low, high: jt.minimum(jt.maximum(x, low), high),
        "Concat": lambda *parts, axis: jt.concat(list(parts), axis),
        "Conv": conv,
        "Flatten": lambda x, axis: x.flatten(axis),
        "Gemm": lambda x, w, b, transB=0, **_: (x @ (w.t() if transB else w)) + b,
        "GlobalAveragePool": lambda x: x.mean([2, 3], keepdims=True),
        "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
        "HardSwish": lambda x: x * (x / 6 + 0.5).clamp(0, 1),
        "Identity": lambda x: x,
        "MaxPool": pool("maximum"),
        "Mul": jt.multiply,
        "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes, keepdims=bool(keepdims)),
        "Relu": jt.nn.relu,
        "Sigmoid": jt.sigmoid,
    }


def translate(jt: Any, path: str) -> Callable[[Any], list[Any]]:
    import onnx
    from onnx.numpy_helper import to_array

    graph, known = onnx.load(path).graph, operations(jt)
    arrays = {each.name: to_array(each) for each in graph.initializer}
    steps = []
    for node in graph.node:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        inputs = list(node.input)
        if node.op_type == "Constant":
            arrays[node.output[0]] = to_array(attributes["value"])
            continue
        if node.op_type not in known:
            raise ValueError(f"convswap has no Jittor form of the operation {node.op_type}")
        if node.op_type == "ReduceMean" and len(inputs) == 2:
            attributes["axes"] = arrays[inputs.pop()].tolist()
        steps.append((known[node.op_type], inputs, attributes, node.output[0]))
    constants = {name: jt.array(array.copy()).stop_grad() for name, array in arrays.items()}

    def build(x: Any) -> list[Any]:
        values = {**constants, graph.input[0].name: x}
        for operation, inputs, attributes, output in steps:
            values[output] = operation(*(values[name] for name in inputs), **attributes)
        return [values[output.name] for output in graph.output]

    # Jittor is lazy, and fuses only what nobody holds: `values` must be gone before it runs.
    return lambda x: [output.numpy() for output in build(x)]


def serve(path: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Jittor and its compiler print

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        jt = import_offline()
        jt.flags.no_grad = 1
        model = translate(jt, path)
        reply({"onednn": jt.compile_extern.use_mkl})
        while True:
            if (array := pickle.load(sys.stdin.buffer)) is not None:
                x = jt.array(array)
            reply(model(x))
    except EOFError:
        return
    except Exception as error:
        reply(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    serve(sys.argv[1])
