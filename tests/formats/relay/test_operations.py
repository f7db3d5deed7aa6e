import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphweld as gw
from tests.graphs import assert_close, normal

IMAGE, ROWS = (2, 4, 7, 6), (3, 5)
INDEX = np.int64([[4, 0], [1, 1], [2, 3]])


def run(expression, *arrays, **options):
    """The value of an expression of %a, %b and so on."""
    named = dict(zip("abcde", arrays))
    text = f"fn ({', '.join(f'%{name}' for name in named)}) {{\n{expression}\n}}"
    return gw.interpret(gw.loads(text, shapes={n: (x.shape, x.dtype) for n, x in named.items()}, **options), named)


CASES = {
    **{f"{name}(%a)": (getattr(torch, name), ROWS) for name in ("tanh", "negative", "sign", "atan", "tan", "isnan")},
    **{
        f"{name}(abs(%a))": (lambda a, name=name: getattr(a.abs(), name)(), ROWS) for name in ("rsqrt", "log2", "log10")
    },
    **{
        f"{name}(%a, %b)": (getattr(torch, name), ROWS, (5,))
        for name in ("subtract", "divide", "floor_divide", "maximum", "greater", "greater_equal", "less")
    },
    **{f"{name}(%a)": (getattr(torch, name), ROWS) for name in ("sinh", "cosh", "asinh")},
    **{f"{name}(%a)": (getattr(torch, name), np.float32([-0.9, 0, 0.3])) for name in ("asin", "acos", "atanh")},
    "acosh(%a)": (torch.acosh, np.float32([1, 2, 1e30])),
    "argmax(%a, axis=[1], select_last_index=True)": (lambda a: torch.tensor([0, 1, 1]).int(), INDEX),
    "cumsum(%a, axis=1, exclusive=True)": (lambda a: a.cumsum(1) - a, ROWS),
    'einsum((%a, %b), equation="ij,kj->ik")': (lambda a, b: a @ b.T, ROWS, (2, 5)),
    "contrib_reverse_reshape(%a, newshape=[-1, 0])": (lambda a: a.reshape(-1, 6), IMAGE),
    "reshape_like(%a, %b, lhs_begin=2, rhs_begin=1)": (lambda a, b: a.reshape(2, 4, 21, 2), IMAGE, (1, 21, 2)),
    "collapse_sum_like(%a, %b)": (lambda a, b: a.sum_to_size(b.shape), IMAGE, (4, 1, 6)),
    'meshgrid((%a, %b), indexing="xy")': (lambda a, b: torch.meshgrid(a, b, indexing="xy"), (2,), (3,)),
    'nn.depth_to_space(%a, block_size=2, mode="CRD")': (lambda a: F.pixel_shuffle(a, 2), (1, 8, 2, 3)),
    "nn.depth_to_space(nn.space_to_depth(%a, block_size=2), block_size=2)": (lambda a: a, (1, 3, 4, 6)),
    "nn.space_to_depth(%a, block_size=2)": (lambda a: F.pixel_unshuffle(a, 2), (2, 1, 4, 6)),
    "nn.space_to_batch_nd(%a, block_shape=[2], paddings=[[1, 0]])": (
        lambda a: torch.cat([F.pad(a, (1, 0))[:, at::2] for at in (0, 1)]),
        ROWS,
    ),
    "nn.batch_to_space_nd(%a, block_shape=[2], crops=[[1, 0]])": (
        lambda a: torch.stack(a.chunk(2), -1).flatten(1)[:, 1:],
        (4, 3),
    ),
    "nn.mirror_pad(%a, pad_width=[[0, 1], [2, 2]])": (
        lambda a: torch.tensor(np.pad(a, [(0, 1), (2, 2)], "symmetric")),
        ROWS,
    ),
    'layout_transform(%a, src_layout="OI", dst_layout="OI2i3o4i")': (
        lambda a: a.reshape(2, 3, 2, 2, 4).permute(0, 2, 3, 1, 4),
        (6, 16),
    ),
    'nn.contrib_dense_pack(%a, %b, weight_layout="NC2n")': (lambda a, b: a @ b.mT.flatten(0, 1).T, ROWS, (3, 5, 2)),
    "nn.group_norm(%a, %b, %c, num_groups=2)": (lambda a, b, c: F.group_norm(a, 2, b, c), IMAGE, (4,), (4,)),
    "nn.lrn(%a, size=3, alpha=0.5f)": (lambda a: F.local_response_norm(a, 3, 0.5, 0.75, 2), IMAGE),
    'image.resize2d(%a, size=[9, 4], method="cubic", cubic_alpha=-0.75f)': (
        lambda a: F.interpolate(a, (9, 4), mode="bicubic"),
        IMAGE,
    ),
    "image.resize1d(%a, size=[9])": (lambda a: F.interpolate(a, 9, mode="linear"), (2, 3, 4)),
    "image.grid_sample(%a, %b)": (
        lambda a, b: F.grid_sample(a, b.movedim(1, -1), align_corners=True),
        IMAGE,
        (2, 2, 3, 4),
    ),
    "vision.roi_align(%a, %b, pooled_size=[2, 2], spatial_scale=0.5f)": (
        lambda a, b: F.avg_pool2d(F.avg_pool2d(a[1:, :, 1:6, :5], 2, 1), 2),
        IMAGE,
        np.float32([[1, 0, 2, 8, 10]]),
    ),
    "scatter(%a, %b, %c, axis=1)": (lambda a, b, c: a.scatter(1, b, c), ROWS, INDEX, (3, 2)),
    "scatter_add(%a, %b, %c, axis=1)": (lambda a, b, c: a.scatter_add(1, b, c), ROWS, INDEX, (3, 2)),
    'scatter_nd(%a, %b, %c, mode="add")': (lambda a, b, c: a.index_put(tuple(b), c, True), (5, 5), INDEX.T, (3,)),
    "gather_nd(%a, %b, batch_dims=1)": (lambda a, b: a.gather(1, b[0]), ROWS, INDEX[None]),
    "one_hot(%a, 1f, 0f, depth=5, axis=0)": (lambda a: F.one_hot(a, 5).movedim(-1, 0).float(), INDEX),
    "reshape(%a, meta[relay.Constant][0], newshape=[5, 3])": (lambda a: a.reshape(5, 3), ROWS),
    "subtract(7, %a)": (lambda a: 7 - a, INDEX),
    "multiply(%a, 0.1f)": (lambda a: a * 0.1, np.float64([1, 3])),
    "concatenate((%a, expand_dims(-1, axis=0)))": (lambda a: F.pad(a, (0, 1), value=-1), INDEX[0]),
    "dyn.nn.upsampling(%a, 2f, 3f)": (lambda a: F.interpolate(a, (14, 18)), IMAGE),
    'nn.upsampling3d(%a, scale_d=2f, scale_w=2f, method="trilinear")': (
        lambda a: F.interpolate(a, (4, 3, 8), mode="trilinear"),
        (1, 2, 2, 3, 4),
    ),
    "trilu(%a, 1)": (lambda a: a.triu(1), ROWS),
    "sequence_mask(%a, %b, axis=1)": (lambda a, b: a * (torch.arange(5) < b[:, None]), ROWS, INDEX[:, 0]),
    "reverse_sequence(%a, %b)": (lambda a, b: a[:, [2, 1, 0, 3]], (1, 4), np.int32([3])),
    "argwhere(greater(%a, 0f))": (lambda a: (a > 0).nonzero().int(), IMAGE),
    "dyn.strided_slice(%a, %b, %c, full(2, shape=[2]))": (
        lambda a, b, c: a[1:9:2, -4:-1:2],
        ROWS,
        np.int64([1, -4]),
        np.int64([9, -1]),
    ),
    "dyn.broadcast_to(%a, shape_of(%b))": (lambda a, b: a.expand_as(b), (5,), ROWS),
    "floor_mod(%a, %b)": (torch.remainder, ROWS, ROWS),
    "floor_divide(%a, -2i64)": (lambda a: a // -2, INDEX - 2),
    "round(%a)": (lambda a: torch.tensor([-3.0, 0, 1, 3]), np.float32([-2.5, 0.49999997, 0.5, 2.5])),
    "clip(%a, a_min=-0.5f, a_max=inff)": (lambda a: a.clamp(min=-0.5), ROWS),
    "where(greater(%a, 0f), %a, ones_like(%a))": (lambda a: a.where(a > 0, 1), ROWS),
    "sum(%a, axis=[1], exclude=True)": (lambda a: a.sum((0, 2, 3)), IMAGE),
    "variance(%a, mean(%a, axis=[1], keepdims=True), axis=[1], unbiased=True)": (lambda a: a.var(1), ROWS),
    "argmax(%a, axis=[2, 3])": (lambda a: a.flatten(2).argmax(2).int(), IMAGE),
    "cumsum(%a, axis=1)": (lambda a: a.cumsum(1), ROWS),
    'topk(%a, k=2, dtype="int64")': (lambda a: a.topk(2), ROWS),
    "argsort(%a, axis=0)": (lambda a: a.argsort(0).int(), ROWS),
    "reshape(%a, newshape=[0, -4, -1, 2, -3])": (lambda a: a.reshape(2, 2, 2, 42), IMAGE),
    "reshape(%a, newshape=[-3, -2, 1])": (lambda a: a.reshape(8, 7, 6, 1), IMAGE),
    "transpose(%a)": (lambda a: a.T, ROWS),
    "expand_dims(%a, axis=-1, num_newaxis=2)": (lambda a: a[..., None, None], ROWS),
    "split(%a, indices_or_sections=[1, 3], axis=1)": (lambda a: a.tensor_split([1, 3], 1), ROWS),
    "stack((%a, %b), axis=-1)": (lambda a, b: torch.stack([a, b], -1), ROWS, ROWS),
    "strided_slice(%a, begin=[0, -4], end=[None, 99], strides=[1, 2])": (lambda a: a[:, -4::2], ROWS),
    'strided_slice(%a, begin=[1], end=[2], slice_mode="size", axes=[1])': (lambda a: a[:, 1:3], ROWS),
    "slice_like(%a, %b, axes=[1])": (lambda a, b: a[:, :2], ROWS, (9, 2)),
    "repeat(%a, repeats=2, axis=1)": (lambda a: a.repeat_interleave(2, 1), ROWS),
    "take(%a, %b, axis=1)": (lambda a, b: a[:, b.clamp(0, 4)], ROWS, INDEX * 2 - 1),
    'take(%a, %b, axis=1, mode="wrap")': (lambda a, b: a[:, b % 5], ROWS, INDEX * 2 - 1),
    "gather(%a, %b, axis=1)": (lambda a, b: a.gather(1, b), ROWS, INDEX),
    "gather_nd(%a, %b)": (lambda a, b: a[b[0], b[1]], (5, 5, 2), INDEX.T),
    "adv_index((%a, %b))": (lambda a, b: a[b], (5, 2), INDEX - 2),
    "meshgrid((%a, %b))": (lambda a, b: torch.meshgrid(a, b, indexing="ij"), (2,), (3,)),
    'add(%a, arange(1f, 3.1f, 0.5f, dtype="float32"))': (lambda a: a + torch.arange(1, 3.1, 0.5), ROWS),
    "nn.pad(%a, 2, pad_width=[[1, 0], [0, 2]])": (lambda a: F.pad(a, (0, 2, 1, 0), value=2), ROWS),
    'nn.pad(%a, pad_width=[[0, 0], [2, 1]], pad_mode="reflect")': (lambda a: F.pad(a, (2, 1), "reflect"), ROWS),
    'nn.pad(%a, pad_width=[[0, 0], [0, 3]], pad_mode="edge")': (lambda a: F.pad(a, (0, 3), "replicate"), ROWS),
    'layout_transform(%a, src_layout="NCHW", dst_layout="NCHW2c")': (
        lambda a: a.reshape(2, 2, 2, 7, 6).permute(0, 1, 3, 4, 2),
        IMAGE,
    ),
    "nn.conv2d(%a, %b, strides=[2, 1], padding=[1, 0, 2, 1], dilation=[1, 2], groups=2)": (
        lambda a, b: F.conv2d(F.pad(a, (0, 1, 1, 2)), b, None, (2, 1), 0, (1, 2), 2),
        *(IMAGE, (6, 2, 3, 2)),
    ),
    'nn.conv2d(%a, %b, groups=6, channels=12, data_layout="NHWC", kernel_layout="HWOI")': (
        lambda a, b: F.conv2d(a.movedim(3, 1), b.permute(2, 3, 0, 1).reshape(12, 1, 3, 3), groups=6).movedim(1, 3),
        *(IMAGE, (3, 3, 6, 2)),
    ),
    "nn.conv2d_transpose(%a, %b, strides=[2, 3], padding=[1, 2], output_padding=[1, 0], groups=2)": (
        lambda a, b: F.conv_transpose2d(a, b, None, (2, 3), (1, 2), (1, 0), 2),
        *(IMAGE, (4, 3, 3, 2)),
    ),
    "nn.max_pool2d(%a, pool_size=[2, 3], strides=[2, 2], padding=[1, 1], ceil_mode=True)": (
        lambda a: F.max_pool2d(F.pad(a, (1, 2, 1, 2), value=-np.inf), (2, 3), 2),  # the last row is all padding
        IMAGE,
    ),
    **{
        f"nn.avg_pool2d(%a, pool_size=[3, 3], strides=[2, 2], padding=[1], ceil_mode=True, count_include_pad={n})": (
            lambda a, n=n: F.avg_pool2d(a, 3, 2, 1, True, n),
            IMAGE,
        )
        for n in (False, True)
    },
    "nn.adaptive_avg_pool2d(%a, output_size=[3, 4])": (lambda a: F.adaptive_avg_pool2d(a, (3, 4)), IMAGE),
    'nn.global_max_pool2d(%a, layout="NHWC")': (lambda a: a.amax((1, 2), True), IMAGE),
    "nn.bias_add(nn.dense(%a, %b, units=4), %c)": (F.linear, ROWS, (4, 5), (4,)),
    'nn.conv2d_transpose(%a, %b, kernel_layout="OIHW")': (
        lambda a, b: F.conv_transpose2d(a, b.transpose(0, 1)),
        *(IMAGE, (4, 4, 3, 2)),
    ),
    'nn.conv2d_transpose(%a, %b, kernel_layout="HWOI")': (  # as before TVM 0.9, when O meant the input
        lambda a, b: F.conv_transpose2d(a, b.permute(2, 3, 0, 1)),
        *(IMAGE, (3, 2, 4, 5)),
    ),
    'nn.batch_matmul(%a, %b, out_dtype="float32")': (torch.matmul, (2, 3, 3), (2, 3, 3)),
    "nn.batch_matmul(nn.batch_matmul(%a, %b, transpose_b=True), %b)": (lambda a, b: a @ b.mT @ b, (2, 3, 3), (2, 3, 3)),
    'image.resize2d(%a, size=[1, 3], method="nearest_neighbor", coordinate_transformation_mode="asymmetric")': (
        lambda a: a[..., [0, 1, 3]],  # 0, 4/3 and 8/3, rounded
        (1, 1, 1, 4),
    ),
    'image.resize1d(%a, size=[3], method="nearest_neighbor", coordinate_transformation_mode="asymmetric", '
    'rounding_method="")': (lambda a: a[..., :3], (1, 1, 4)),
    "nn.avg_pool1d(%a, pool_size=[1], strides=[2], ceil_mode=True)": (lambda a: F.pad(a[..., ::2], (0, 1)), (1, 2, 4)),
    "nn.max_pool2d(%a, pool_size=[2], strides=[2])": (lambda a: F.max_pool2d(a, 2), IMAGE),
    "nn.adaptive_avg_pool2d(%a, output_size=[2, 2])": (
        lambda a: F.adaptive_avg_pool2d(a.double(), 2).int(),
        (normal(*IMAGE) * 50).astype("int32"),
    ),
    "%a - %b * 2f / (%a * %a + 1f) - 1f >= %b": (lambda a, b: a - b * 2 / (a * a + 1) - 1 >= b, ROWS, ROWS),
    'take(cast(%a, dtype="float64"), int64(1), axis=0,)': (lambda a: a.double()[1], ROWS),
    "where(%a > 0f, %b, -1f * %b)": (lambda a, b: torch.where(a[:, None] > 0, b, -b), (3,), ROWS),
    "nn.nll_loss(%a, %b, abs(%c), ignore_index=1)": (
        lambda a, b, c: F.nll_loss(a, b, c.abs(), ignore_index=1),
        *((3, 5, 2), INDEX, (5,)),
    ),
    "nn.dilate(%a, strides=[1, 2])": (lambda a: torch.stack([a, a * 0], -1).flatten(1)[:, :-1], ROWS),
    "sliding_window(%a, axis=2, window_shape=[3, 2], strides=[2, 3])": (
        lambda a: a.unfold(2, 3, 2).unfold(3, 2, 3),
        IMAGE,
    ),
    'searchsorted(sort(%a), %b, dtype="int64")': (lambda a, b: torch.searchsorted(a.sort()[0], b), ROWS, (3, 2)),
    "unravel_index(%a, %b)": (lambda a, _: torch.stack(torch.unravel_index(a, (2, 3))), INDEX, np.int64([2, 3])),
    "unique(%a, sorted=False, return_counts=True)": (
        lambda _: tuple(torch.tensor(x).int() for x in ([7, 3, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [2], [3, 1, 0, 0])),
        np.int32([7, 3, 7, 7]),
    ),
    "invert_permutation(%a)": (torch.argsort, np.int64([2, 0, 3, 1])),
    "sparse_to_dense(%a, %b, 0f, output_shape=[5, 4])": (
        lambda a, b: torch.zeros(5, 4).index_put(tuple(a.T), b),
        *(INDEX, (3,)),
    ),
    "strided_set(%a, %b, stack((0,)), stack((3,)), stack((2,)))": (
        lambda a, b: a.slice_scatter(b, 0, 0, 3, 2),
        *(ROWS, (2, 5)),
    ),
    "dyn.expand_dims(%a, 1)": (lambda a: a[:, None], ROWS),
    "image.affine_grid(%a, target_shape=[3, 4])": (
        lambda a: F.affine_grid(a, (2, 1, 3, 4), align_corners=True).permute(0, 3, 1, 2),
        (2, 2, 3),
    ),
    "image.crop_and_resize(%a, %b, %c, crop_size=[5, 4])": (
        lambda a, *_: F.interpolate(a[1:, :, :4], (5, 4), mode="bilinear", align_corners=True),
        *(IMAGE, np.float32([[0, 0, 0.5, 1]]), np.int32([1])),
    ),
    "vision.yolo_reorg(%a, stride=2)": (
        lambda a: F.pixel_unshuffle(a.view(2, 1, 8, 12), 2).view(2, 16, 2, 3),
        (2, 4, 4, 6),
    ),
    "relay.op.annotation.simulated_quantize(%a, 0.25f, -3f, 3f, kind=1)": (
        lambda a: torch.fake_quantize_per_tensor_affine(a, 0.25, 0, -3, 3),
        ROWS,
    ),
    "qnn.avg_pool2d(%a, 0.5f, 1, 0.25f, 3, pool_size=[1, 2])": (
        lambda _: torch.tensor([[[[7, 14]]]], dtype=torch.int8),  # of 5, 9 and 19 on the new scale
        np.int8([[[[2, 4, 9]]]]),
    ),
    "nn.batch_matmul(%a, %b)": (lambda a, b: a @ b.mT, (2, 3, 5), (2, 4, 5)),
    "nn.batch_matmul(%a, %b, transpose_a=True)": (lambda a, b: a.mT @ b, (2, 5, 3), (2, 5, 4)),
    "nn.batch_norm(%a, %b, %c, %d, exp(%d), epsilon=0.1f).0": (
        lambda a, b, c, d: F.batch_norm(a, d, d.exp(), b, c, eps=0.1),
        *(IMAGE, (4,), (4,), (4,)),
    ),
    "nn.layer_norm(%a, %b, %c)": (lambda a, b, c: F.layer_norm(a, (5,), b, c), ROWS, (5,), (5,)),
    "nn.instance_norm(%a, %b, %c)": (lambda a, b, c: F.instance_norm(a, weight=b, bias=c), IMAGE, (4,), (4,)),
    "nn.log_softmax(%a, axis=0)": (lambda a: a.log_softmax(0), ROWS),
    "nn.prelu(%a, %b)": (F.prelu, IMAGE, (4,)),
    "image.resize2d(%a, size=[9, 4])": (lambda a: F.interpolate(a, (9, 4), mode="bilinear"), IMAGE),
    "nn.upsampling(%a, scale_h=2f, scale_w=3f)": (lambda a: F.interpolate(a, (14, 18)), IMAGE),
    'nn.upsampling(%a, scale=2, method="BILINEAR", align_corners=True)': (
        lambda a: F.interpolate(a, (14, 12), mode="bilinear", align_corners=True),
        IMAGE,
    ),
}


@pytest.mark.parametrize("expression", CASES)
def test_against_pytorch(expression):
    reference, *operands = CASES[expression]
    arrays = [normal(*x, seed=at) if isinstance(x, tuple) else x for at, x in enumerate(operands)]
    expected = reference(*map(torch.tensor, arrays))
    for found, wanted in zip(
        run(expression, *arrays), expected if isinstance(expected, tuple) else [expected], strict=True
    ):
        assert_close(found, wanted.numpy())


def test_an_unsupported_value_is_refused_by_name():
    with pytest.raises(gw.UnsupportedError, match="method='area'"):
        run('image.resize2d(%a, size=[2, 2], method="area")', normal(*IMAGE))


DETECTIONS = np.float32(
    [
        [0, 0.25, 8, 8, 9, 9],  # at the score threshold
        [0, 0.6, 0, 0, 1, 1],  # overlaps the best by exactly a half
        [1, 0.7, 0, 0, 2, 1],  # the best's box, in another class
        [0, 0.9, 0, 0, 2, 1],
        [0, 0.6, 5, 5, 6, 6],  # ties with row 1
        [0, 0.3, 7, 7, 8, 8],
    ]
)


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({}, [3, 2, 4, 5, None, None]),
        ({"iou_threshold": 0.51}, [3, 2, 1, 4, 5, None]),
        ({"top_k": 3}, [3, 2, None, None, None, None]),
        ({"force_suppress": True}, [3, 4, 5, None, None, None]),
        ({"invalid_to_bottom": False}, [3, 2, None, 4, 5, None]),
    ],
)
def test_detection(changes, rows):
    program = """%0 = vision.get_valid_counts(%a, meta.relay.attrs.GetValidCountsAttrs(id=0))
    (%0.0, %0.1, vision.nms(%0.1, %0.0, meta.relay.attrs.NMSAttrs(id=1)))"""
    batch = np.stack([DETECTIONS * np.float32([1, 0, 1, 1, 1, 1]), DETECTIONS])
    attributes = {0: {"score_threshold": 0.25}, 1: {"iou_threshold": 0.5, **changes}}
    counts, valid, kept = run(program, batch, attributes=attributes)
    assert counts.tolist() == [0, 5]
    assert valid[1].tolist() == [*DETECTIONS[1:].tolist(), [-1] * 6]
    assert kept.tolist() == [[[-1] * 6] * 6, [[-1] * 6 if at is None else DETECTIONS[at].tolist() for at in rows]]


@pytest.mark.parametrize(("most", "rows"), [(-1, [3, 4, 5, 0]), (2, [3, 4])])
def test_late_suppression_gives_indices(most, rows):
    program = f"vision.non_max_suppression(%a, %b, %c, {most}, 0.5f, meta[relay.attrs.NonMaximumSuppressionAttrs][0])"
    boxes = DETECTIONS[None, :, [1, 4, 5, 2, 3]]  # no class, and the corners swapped
    found, count = run(program, boxes, np.int32([6]), np.int32([range(10, 16)]))
    assert (found.tolist(), count.tolist()) == ([[at + 10 for at in rows] + [-1] * (6 - len(rows))], [[len(rows)]])


def test_late_suppression_gives_rows():
    program = """%0 = vision.get_valid_counts(%a, 0.25f, meta[relay.attrs.GetValidCountsAttrs][0]);
    vision.non_max_suppression(%0.1, %0.0, %0.2, -1, 0.5f, meta[relay.attrs.NonMaximumSuppressionAttrs][0])"""
    assert run(program, DETECTIONS[None])[0].tolist() == [[*DETECTIONS[[3, 2, 4, 5]].tolist(), [-1] * 6, [-1] * 6]]


def test_anchors():
    (boxes,) = run("vision.multibox_prior(%a, sizes=[0.5f], ratios=[1f, 4f])", normal(1, 1, 1, 2))
    wanted = [[0.125, 0.25, 0.375, 0.75], [0, 0.375, 0.5, 0.625], [0.625, 0.25, 0.875, 0.75], [0.5, 0.375, 1, 0.625]]
    assert boxes.tolist() == [wanted]


def test_decoding_boxes():
    scores = np.float32([[[0.9, 0.1], [0.05, 0.25], [0.05, 0.5]]])
    moves, anchors = np.float32([[0, 0, 0, 0, 1, 0, 0, np.log(2)]]), np.float32([[[0, 0, 1, 1], [0, 0, 0.5, 0.5]]])
    program = "vision.multibox_transform_loc(%a, %b, %c, threshold=0.1f, variances=[0.5f, 1f, 1f, 1f])"
    rows, count = run(program, scores, moves, anchors)
    assert_close(rows, np.float32([[[1, 0.5, 0.25, 0, 0.75, 0.75], [-1] * 6]]))
    assert count.tolist() == [1]


def test_suppression_of_every_class():
    scores = np.float32([[DETECTIONS[:, 1], [0, 0.8, 0, 0.7, 0, 0]]])
    rows, (count,) = run(
        "vision.all_class_non_max_suppression(%a, %b, 2i64, 0.5f, 0.25f)", DETECTIONS[None, :, 2:], scores
    )
    assert rows[:count].tolist() == [[0, 0, 3], [0, 0, 4], [0, 1, 1]]
