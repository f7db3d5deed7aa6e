"""Resizing and resampling images."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.common import interpolation
from graphweld.formats.relay.operations.shapes import layout_transform
from graphweld.formats.relay.operations.table import OPERATIONS, rule
from graphweld.formats.tables import Raw, choose, only
from graphweld.ir import Array, Value, dims
from graphweld.ir.types import F32, FLOATS
from graphweld.ops.precision import working_type

_IS_NEAREST = {"nearest_neighbor": True, "linear": False, "bilinear": False, "trilinear": False}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": lambda places: np.floor(places + 1e-5),  # TVM's allowance for rounding
    "ceil": lambda places: np.ceil(places - 1e-5),
    "round": lambda places: np.floor(places + 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
}


def _places(extent: dims.Dim, count: int, mode: str) -> Array:
    """Where `count` samples fall along an axis, rounded to float32 at the same steps as in TVM."""
    at, old = np.arange(count, dtype=F32), F32.type(common.fixed(extent))
    scale = old / max(count, 1)
    places = {
        "half_pixel": (at + 0.5) * scale - 0.5,
        "align_corners": (old - 1) / max(count - 1, 1) * at,
        "asymmetric": scale * at,
        "pytorch_half_pixel": ((at + 0.5) * scale - 0.5) * (count > 1),
        "tf_half_pixel_for_nn": (at + 0.5) * scale,
    }
    return choose("coordinate_transformation_mode", mode, places)


def _linear(x: Value, axis: int, places: Array) -> Value:
    """Places outside read the edge, and whole ones only copy."""
    places = np.clip(places, 0, common.fixed(x.shape[axis]) - 1)
    below, above = (ops.constant(whole, "int64") for whole in (np.floor(places), np.ceil(places)))
    if not (places % 1).any():
        return ops.take(x, below, axis)
    return interpolation.blend(x, axis, interpolation.linear_taps(below, above, ops.constant(places % 1, x.dtype)))


@rule("image.resize")
def resize(
    data: Value,
    size: list[int],
    roi: list[float] | None = None,
    layout: str = "",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
    cubic_alpha: float = -0.5,
    cubic_exclude: bool = False,
    extrapolation_value: float = 0,
    out_dtype: str = "",
    align_corners: bool | None = None,
) -> Value:
    """`roi` and `extrapolation_value` matter only to a mode that is refused. `align_corners` is from before 2020."""
    mode = {None: coordinate_transformation_mode, True: "align_corners", False: "asymmetric"}[align_corners]
    rounding = rounding_method or ("round" if mode == "align_corners" else "floor")
    plain, method = "NC" + "DHW"[-len(size) :], method.lower()
    x = layout_transform(data, layout or plain, plain)
    x = x if x.dtype in FLOATS or method == "nearest_neighbor" else ops.cast(x, "float32")
    for axis, count in zip(range(2, x.rank), size, strict=True):
        places = _places(x.shape[axis], count, mode)
        if method.endswith("cubic"):
            at, cubic = ops.constant(places, working_type(x.dtype)), interpolation.cubic(cubic_alpha)
            x = interpolation.interpolate(x, axis, at, cubic, exclude_outside=cubic_exclude)
        elif choose("method", method, _IS_NEAREST):
            x = _linear(x, axis, choose("rounding_method", rounding, _ROUNDINGS)(places))
        else:
            x = _linear(x, axis, places)
    return layout_transform(ops.cast(x, out_dtype or data.dtype), plain, layout or plain)


@rule("image.resize1d", "image.resize2d", "image.resize3d")
def late_resize(data: Value, **attributes: Raw) -> Value:
    """These print the empty `rounding_method` that Python passes, because their own default is "round"."""
    return OPERATIONS.apply("image.resize", [data], {"rounding_method": "round"} | attributes)


@rule("dyn.image.resize2d")
def dynamic_resize(data: Value, *operands: Raw, **attributes: Raw) -> Value:
    return OPERATIONS.apply("image.resize2d", [data], attributes | dict(zip(("size", "roi"), operands)))


@rule("image.grid_sample")
def grid_sample(
    data: Value,
    grid: Value,
    method: str = "bilinear",
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Value:
    only("layout", layout, "NCHW", "NCDHW")
    return interpolation.grid_sample(data, ops.move_axis(grid, 1, -1), align_corners, method, padding_mode)


@rule("image.affine_grid")
def affine_grid(data: Value, target_shape: list[int]) -> Value:
    """For each matrix, where it moves the points of a grid from -1 to 1, as [N, (x, y), H, W]."""
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, size) for size in target_shape), indexing="ij")
    points = ops.constant(np.stack([columns, rows, np.ones_like(rows)]).reshape(3, -1), data.dtype)
    return ops.reshape(data @ points, (data.shape[0], 2, *target_shape))


@rule("image.crop_and_resize")
def crop_and_resize(
    data: Value,
    boxes: Value,
    box_indices: Value,
    crop_size: list[int],
    layout: str = "NCHW",
    method: str = "bilinear",
    extrapolation_value: float = 0,
    out_dtype: str = "",
) -> Value:
    """A box is a row (y1, x1, y2, x2), in which 1 is the last pixel."""
    image = ops.cast(layout_transform(data, layout, "NHWC"), boxes.dtype)
    corners = [ops.per_channel(corner, 3, 0) for corner in ops.split(boxes, 1, [1] * 4)]
    taps, is_inside = [], ops.constant(True)
    for at, (count, extent) in enumerate(zip(crop_size, image.shape[1:3], strict=True)):
        steps, last = ops.per_channel(ops.cast(ops.iota(count), boxes.dtype), 3, at + 1), extent - 1
        place = corners[at] * last + steps * ((corners[at + 2] - corners[at]) * last / max(count - 1, 1))
        is_inside &= (place >= 0) & (place <= last)
        place = ops.clip(place, 0, last)
        place = ops.floor(place + 0.5) if choose("method", method, _IS_NEAREST) else place
        taps.append(interpolation.linear_taps(ops.floor(place), ops.ceil(place), place - ops.floor(place)))
    first, *rest = interpolation.corners(image, ops.per_channel(ops.cast(box_indices, "int64"), 3, 0), taps)
    result = ops.select(ops.unsqueeze(is_inside, -1), sum(rest, first), extrapolation_value)
    return layout_transform(ops.cast(result, out_dtype or data.dtype), "NHWC", layout)


@rule("vision.yolo_reorg")
def yolo_reorg(data: Value, stride: int = 1) -> Value:
    """Darknet's space to depth, which first views the data as fewer and larger channels."""
    batch, channels, height, width = data.shape
    blocks = ops.reshape(data, (batch, channels // stride**2, height, stride, width, stride))
    moved = ops.transpose(blocks, (0, 3, 5, 1, 2, 4))
    return ops.reshape(moved, (batch, channels * stride**2, height // stride, width // stride))


@rule("vision.roi_align")
def roi_align(
    data: Value,
    rois: Value,
    pooled_size: list[int],
    spatial_scale: float,
    sample_ratio: int = -1,
    layout: str = "NCHW",
    mode: str = "avg",
) -> Value:
    """A region is a row (image, x1, y1, x2, y2). The sampling is that of ONNX's first RoiAlign."""
    from graphweld.formats.onnx.operations.resampling import roi_align as onnx_roi_align

    only("mode", mode, "avg")
    images, corners = ops.split(rois, 1, [1, 4])
    regions = layout_transform(data, layout, "NCHW"), corners, ops.cast(ops.squeeze(images, 1), "int64")
    height, width = pooled_size
    result = onnx_roi_align(*regions, None, mode, height, width, max(sample_ratio, 0), spatial_scale, opset=10)
    return layout_transform(result, "NCHW", layout)


@rule("nn.upsampling")
def upsampling(
    data: Value,
    scale: float = 1,
    scale_h: float | None = None,
    scale_w: float | None = None,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Value:
    scales = {"H": scale_h or scale, "W": scale_w or scale}
    size = [round(common.fixed(data.shape[layout.index(axis)]) * factor) for axis, factor in scales.items()]
    return resize(data, size, None, layout, method, "align_corners" if align_corners else "asymmetric")


@rule("dyn.nn.upsampling")
def dynamic_upsampling(data: Value, *scales: Raw, **attributes: Raw) -> Value:
    return OPERATIONS.apply("nn.upsampling", [data], attributes | dict(zip(("scale_h", "scale_w"), scales)))


@rule("nn.upsampling3d")
def upsampling3d(
    data: Value,
    scale_d: float = 1,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCDHW",
    method: str = "nearest_neighbor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    scales = zip("DHW", (scale_d, scale_h, scale_w))
    size = [round(common.fixed(data.shape[layout.index(axis)]) * factor) for axis, factor in scales]
    return resize(data, size, None, layout, method, coordinate_transformation_mode)
