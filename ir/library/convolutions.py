"""The convolutions of cuDNN and MIOpen. A call's window is always that of the forward pass."""

import math
import re
from collections.abc import Callable, Sequence

from ..attributes import CODECS, ConvDims, WindowDim
from ..module import Instruction
from ..types import F32, S32, element_type
from .table import UndefinedError, config_of, defines
from .terms import Term

_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "kNone": lambda x: x,
    "kSigmoid": lambda x: x.apply("logistic"),
    "kRelu": lambda x: x.each("maximum", 0),
    "kRelu6": lambda x: x.each("maximum", 0).each("minimum", 6),
    "kTanh": lambda x: x.apply("tanh"),
    "kElu": lambda x: x.where(x.test("GT", 0), x.apply("exponential-minus-one")),
    "kGeluExact": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1),
}
_MODES = "kNone kSigmoid kRelu kRelu6 kReluX kTanh kBandPass kElu kLeakyRelu kGeluExact".split()
_GRAPH_OPS = {
    "add": "add",
    "min": "minimum",
    "max": "maximum",
    "scale": "multiply",
    "invscale": "divide",
}


class _Call:
    """A convolution call, with arrays ordered as batch, feature, space.

    Kernels are ordered as input, output, space.
    """

    def __init__(self, op: Instruction) -> None:
        self.config = config_of(op, "cudnn_conv_backend_config")
        self.window: Sequence[WindowDim] = op.attr("window")
        self.groups, self.result = op.attr("feature_group_count"), op.shape.leaves()[0]
        labels = op.attr("dim_labels")
        sides = re.split("_|->", CODECS["dim_labels"].write(labels))
        space = "".join(map(str, range(len(self.window))))
        # In an array of int8, `?` marks a vector of features that is stored last.
        self.input, self.kernel, self.output = (
            [side.index(label) for label in order + space if label in side]
            for side, order in zip(sides, ("bf?", "i?o", "bf?"), strict=True)
        )
        self.precision = {k: v for k, v in op.attributes.items() if k == "operand_precision"}

    def ordered(self, x: Term, axes: list[int]) -> Term:
        x, at = x.transpose(axes), int(axes is not self.kernel)
        if len(axes) == len(self.window) + 2:
            return x
        return x.reshape((*x.dims[:at], x.dims[at] * x.dims[at + 1], *x.dims[at + 2 :]))

    def as_result(self, x: Term, axes: list[int]) -> Term:
        stored = x.saturated(self.result.type).reshape(self.result.dims[axis] for axis in axes)
        return stored.transpose(axes.index(axis) for axis in range(len(axes)))

    def convolve(self, x: Term, kernel: Term, window: Sequence[WindowDim], **groups: int) -> Term:
        """Convolve, and scale by conv_result_scale. Integers are summed exactly first."""
        labels, wide = (
            ConvDims(*[tuple(range(len(x.dims)))] * 3),
            x.type if x.type.bits > 32 else F32,
        )
        total = x.apply(
            "convolution",
            kernel,
            window=window,
            dim_labels=labels,
            **groups,
            **self.precision,
            result_type=S32 if x.type.is_integer else wide,
        )
        scale = self.config.get("conv_result_scale", 1)
        return total if self.result.type is S32 and scale == 1 else total.to(wide) * scale

    def forward(self, x: Term, kernel: Term) -> Term:
        x, kernel = self.ordered(x, self.input), self.ordered(kernel, self.kernel)
        return self.convolve(x, kernel, self.window, feature_group_count=self.groups)


def _dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


@defines("__cudnn$convForward")
def _forward(op: Instruction, x: Term, kernel: Term) -> list[Term]:
    call = _Call(op)
    return [call.as_result(call.forward(x, kernel), call.output)]


@defines("__cudnn$convBiasActivationForward")
def _fused(op: Instruction, x: Term, kernel: Term, bias: Term, *side: Term) -> list[Term]:
    call = _Call(op)
    y = call.forward(x, kernel).to(F32 if x.type.bits <= 32 else x.type)
    for extra in side:
        y += call.ordered(extra, call.output).to(y.type) * call.config.get("side_input_scale", 0)
    y += bias.to(y.type).reshape(y.dims[1:2]).along(y.dims, [1])
    mode = call.config.get("activation_mode", 0)
    mode = _MODES[int(mode)] if str(mode).isdigit() else mode
    if mode == "kLeakyRelu":
        y = y.where(y.test("GT", 0), y * call.config.get("leakyrelu_alpha", 0))
    elif mode in _ACTIVATIONS:
        y = _ACTIVATIONS[mode](y)
    else:
        raise UndefinedError(f"the activation {mode}")
    return [call.as_result(y, call.output)]


@defines("__cudnn$convForwardGraph")
def _graph(op: Instruction, x: Term, kernel: Term, *extra: Term) -> list[Term]:
    """Run a graph of steps written `id:[type]name(ids);`.

    A step that lacks an operand takes the call's next one.
    """
    call, values, operands, maxima = _Call(op), {}, list(extra), []
    y = call.forward(x, kernel)
    for key, type_name, name, ids in re.findall(
        r"(\d+):\[(\w+)\](\w+)\((.*?)\);", call.config["serialized_graph"]
    ):
        given = [values[n] for n in ids.split(",") if n]
        if name == "amax":
            maxima.append(given[0].amax())
            continue
        if name in _GRAPH_OPS:
            other = given[1] if given[1:] else operands.pop(0).to(y.type)
            if not given[1:] and other.dims:
                other = call.ordered(other, call.output)
            y = given[0].each(_GRAPH_OPS[name], other)
        elif name in ("relu", "elu"):
            y = _ACTIVATIONS[f"k{name.title()}"](given[0])
        elif name != "conv":
            raise UndefinedError(f"the step {name}")
        values[key] = y.saturated(element_type(type_name)).to(element_type(type_name)).to(y.type)
    return [call.as_result(y, call.output), *maxima]


@defines("__cudnn$convBackwardInput")
def _backward_input(op: Instruction, gradient: Term, kernel: Term) -> list[Term]:
    call = _Call(op)
    gradient, kernel = call.ordered(gradient, call.output), call.ordered(kernel, call.kernel)
    inputs, outputs, *space = kernel.dims
    grouped = kernel.reshape((inputs, call.groups, outputs // call.groups, *space))
    swapped = grouped.transpose([2, 1, 0, *range(3, len(grouped.dims))])
    kernel, window = swapped.reshape((outputs // call.groups, inputs * call.groups, *space)), []
    for w, axis, size in zip(call.window, call.input[2:], gradient.dims[2:], strict=True):
        low = (w.size - 1) * w.window_dilation - w.low
        high = _dilated(call.result.dims[axis], w.base_dilation) + w.low - _dilated(size, w.stride)
        window.append(
            WindowDim(
                w.size, w.base_dilation, low, high, w.stride, w.window_dilation, not w.reversed
            )
        )
    return [
        call.as_result(
            call.convolve(gradient, kernel, window, feature_group_count=call.groups), call.input
        )
    ]


@defines("__cudnn$convBackwardFilter")
def _backward_filter(op: Instruction, x: Term, gradient: Term) -> list[Term]:
    call = _Call(op)
    x, gradient, window = call.ordered(x, call.input), call.ordered(gradient, call.output), []
    for w, size, count in zip(call.window, x.dims[2:], gradient.dims[2:], strict=True):
        read = _dilated(count, w.stride) + (w.size - 1) * w.window_dilation
        high = read - _dilated(size, w.base_dilation) - w.low
        window.append(WindowDim(count, w.window_dilation, w.low, high, w.base_dilation, w.stride))
    x = x.transpose([1, 0, *range(2, len(x.dims))])
    kernel = call.convolve(x, gradient, window, batch_group_count=call.groups)
    if turned := [2 + n for n, w in enumerate(call.window) if w.reversed]:
        kernel = kernel.apply("reverse", dimensions=turned)
    return [call.as_result(kernel, call.kernel)]


@defines("__cudnn$convReorderFilter __cudnn$convReorderFilterAndBias")
def _reorder(_: Instruction, *operands: Term) -> list[Term]:
    """Leave the filter as it is.

    Only cuDNN's convolution reads the new order, and it is defined here on the old one.
    """
    return list(operands)
