"""The layers of `torch.nn` that `call_module` nodes call, from the text of `print(module)`."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from graphweld.errors import UnsupportedError
from graphweld.formats import aten
from graphweld.formats.aten import Program, Tensor
from graphweld.formats.fx import calls, targets
from graphweld.formats.fx.nodes import argument, parsing
from graphweld.formats.tables import only

_ENTRY = re.compile(r"\((\w+|\d{1,9}-\d{1,9})\): (?:\d+ x )?(\w+)\((?:(.*)\))?")

Weight = Callable[..., Tensor]  # from a parameter's name and its sizes


class Module(NamedTuple):
    """`options` is the text in its brackets. A child's name may be a range, such as `0-11`."""

    kind: str
    options: str | None
    line: int
    children: dict[str, Module]

    def find(self, path: str) -> Module | None:
        module: Module | None = self
        for name in path.split("."):
            module = module and module._child(name)
        return module

    def _child(self, name: str) -> Module | None:
        if name in self.children or not re.fullmatch(r"\d{1,9}", name):
            return self.children.get(name)
        ranges = ((key.split("-"), child) for key, child in self.children.items() if "-" in key)
        return next((child for (first, last), child in ranges if int(first) <= int(name) <= int(last)), None)


def printed_module(text: str) -> Module:
    """The tree of modules. Its brackets say how they nest, so it needs no indentation."""
    path = [Module("", None, 0, {})]
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if entry := _ENTRY.fullmatch(line):
            module = path[-1].children.setdefault(entry[1], Module(entry[2], entry[3], number, {}))
            path += [module] * (entry[3] is None)
        elif line == ")" and len(path) > 1:
            path.pop()
    return path[0]


def resolve(root: Module, path: str, program: Program) -> targets.Target | None:
    """The function that the module at `path` computes in eval mode, or None if the text does not tell."""
    module = root.find(path)
    if module is None or module.options is None or module.kind not in _LAYERS:
        return None
    with parsing(module.options, program.request.origin(module.line)):
        printed = ast.parse(f"layer({module.options})", mode="eval").body
        if not isinstance(printed, ast.Call):
            raise ValueError("it is not a layer")
        sizes = [argument(item, str) for item in printed.args]
        options = {str(word.arg): argument(word.value, str) for word in printed.keywords}
    options |= program.request.attributes.get(path, {})
    if assumed := [f"{name}={value}" for name, value in _omitted(module.kind, options).items() if name not in options]:
        remedy = f"--attribute {path}.NAME=VALUE changes one"
        program.note(f"{module.kind} {path} does not print these options: assumed {', '.join(assumed)}; {remedy}")
    if module.kind.startswith(("Dropout", "BatchNorm", "InstanceNorm")):
        program.note("print(module) omits `training`, so dropouts and norms are taken to be in eval mode")

    def call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs = [*args, *kwargs.values()]
        if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
            raise UnsupportedError(f"{module.kind} takes one tensor here", remedy="Print the result of torch.export.")
        dtype = None if module.kind == "Embedding" else inputs[0].dtype

        def weight(name: str, *shape: int) -> Tensor:
            return program.weight(f"{path}.{name}", shape, dtype)

        with parsing(f"{module.kind}({module.options})", program.request.origin(module.line)):
            return _LAYERS[module.kind](inputs[0], weight, *sizes, **options)

    return call


def _omitted(kind: str, printed: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the options that a layer never prints, of those that could change its result."""
    omitted: dict[str, Any] = {}
    if kind.startswith("AvgPool"):
        omitted["ceil_mode"] = False
        if printed.get("padding") not in (0, (0,), (0, 0), (0, 0, 0)):
            omitted["count_include_pad"] = True
        if kind != "AvgPool1d":
            omitted["divisor_override"] = None
    elif kind.startswith("MaxPool"):
        omitted["return_indices"] = False
    elif kind == "Upsample":
        if str(printed.get("mode")).endswith(("linear", "cubic")):
            omitted["align_corners"] = False
        if "scale_factor" in printed:
            omitted["recompute_scale_factor"] = False
    return omitted


def _linear(x: Tensor, weight: Weight, in_features: int, out_features: int, bias: bool = True) -> Any:
    return aten.call("linear", [x, *_affine(weight, (out_features, in_features), out_features, bias)])


def _affine(weight: Weight, shape: Sequence[int], channels: int, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    return weight("weight", *shape), weight("bias", channels) if has_bias else None


def _convolution(
    name: str,
    x: Tensor,
    weight: Weight,
    inputs: int,
    outputs: int,
    kernel_size: Sequence[int],
    bias: bool = True,
    padding_mode: str = "zeros",
    **options: Any,
) -> Any:
    groups = options.get("groups", 1) or 1
    channels = (inputs, outputs // groups) if "transpose" in name else (outputs, inputs // groups)
    if padding_mode != "zeros":
        pads = [pad for pad in reversed(options.pop("padding", [0] * len(kernel_size))) for _ in range(2)]
        x = aten.call("pad", [x, pads, padding_mode])
    return aten.call(name, [x, *_affine(weight, (*channels, *kernel_size), outputs, bias)], options)


def _scale_and_shift(weight: Weight, shape: Sequence[int], affine: bool, bias: bool) -> list[Tensor | None]:
    return [weight(name, *shape) if has else None for name, has in (("weight", affine), ("bias", affine and bias))]


def _running_norm(
    name: str,
    x: Tensor,
    weight: Weight,
    channels: int,
    *,
    eps: float,
    momentum: Any,
    affine: bool,
    bias: bool = True,
    track_running_stats: bool = True,
) -> Any:
    parameters = _scale_and_shift(weight, [channels], affine, bias)
    statistics = [weight(f"running_{kind}", channels) if track_running_stats else None for kind in ("mean", "var")]
    return aten.call(name, [x, *parameters, *statistics, not track_running_stats, 0.0, eps])


def _layer_norm(
    x: Tensor, weight: Weight, shape: Sequence[int], eps: float, elementwise_affine: bool, bias: bool = True
) -> Any:
    return aten.call("layer_norm", [x, shape, *_scale_and_shift(weight, shape, elementwise_affine, bias), eps])


def _rms_norm(x: Tensor, weight: Weight, shape: Sequence[int], eps: float | None, elementwise_affine: bool) -> Any:
    return aten.call("rms_norm", [x, shape, weight("weight", *shape) if elementwise_affine else None, eps])


def _group_norm(
    x: Tensor, weight: Weight, groups: int, channels: int, eps: float, affine: bool, bias: bool = True
) -> Any:
    return aten.call("group_norm", [x, groups, *_scale_and_shift(weight, [channels], affine, bias), eps])


def _embedding(x: Tensor, weight: Weight, rows: int, width: int, max_norm: Any = None, **options: Any) -> Any:
    only("max_norm", max_norm, None)
    return _stateless("torch.nn.functional.embedding", x, weight, weight("weight", rows, width), **options)


def _stateless(path: str, x: Tensor, weight: Weight, /, *sizes: Any, **options: Any) -> Any:
    function = calls.resolve("call_function", path)
    assert function is not None
    return function([x, *sizes], options)


def _padding(mode: str, x: Tensor, weight: Weight, padding: Sequence[int], value: float | None = None) -> Any:
    return aten.call("pad", [x, padding, mode, value])


_FUNCTIONS = """
    ReLU:relu ReLU6:relu6 LeakyReLU:leaky_relu ELU:elu SELU:selu CELU:celu GELU:gelu SiLU:silu Mish:mish GLU:glu
    Sigmoid:sigmoid Tanh:tanh Hardtanh:hardtanh Hardsigmoid:hardsigmoid Hardswish:hardswish Softplus:softplus
    Softmax:softmax LogSoftmax:log_softmax Upsample:interpolate Flatten:flatten PixelShuffle:pixel_shuffle
"""
_LAYERS: dict[str, Callable[..., Any]] = {
    "Linear": _linear,
    "Embedding": _embedding,
    "LayerNorm": _layer_norm,
    "RMSNorm": _rms_norm,
    "GroupNorm": _group_norm,
    "PReLU": lambda x, weight, num_parameters: aten.call("prelu", [x, weight("weight", num_parameters)]),
    **dict.fromkeys(("Identity", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d"), lambda x, weight, **options: x),
}
_stateless_layers = dict(pair.split(":") for pair in _FUNCTIONS.split())
for _rank in ("1d", "2d", "3d"):
    for _kind, _name in (("Conv", "conv"), ("ConvTranspose", "conv_transpose")):
        _LAYERS[_kind + _rank] = functools.partial(_convolution, _name + _rank)
    for _kind in ("Batch", "Instance"):
        _LAYERS[f"{_kind}Norm{_rank}"] = functools.partial(_running_norm, f"{_kind.lower()}_norm")
    for _kind, _name in (("Zero", "constant"), ("Constant", "constant"), ("Reflection", "reflect")):
        _LAYERS[f"{_kind}Pad{_rank}"] = functools.partial(_padding, _name)
    for _kind, _name in (("Max", "max"), ("Avg", "avg"), ("AdaptiveAvg", "adaptive_avg")):
        _stateless_layers[f"{_kind}Pool{_rank}"] = f"{_name}_pool{_rank}"
for _kind, _name in _stateless_layers.items():
    _LAYERS[_kind] = functools.partial(_stateless, f"torch.nn.functional.{_name}")
