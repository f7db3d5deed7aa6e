import re

import numpy as np
import pytest

import graphweld as gw
from graphweld.synthetic.sampling import random_inputs
from tests.formats.damage import damaged
from tests.graphs import assert_close, shared

EARLY = """\
A page about fn and such.
fn (%x: Tensor[(2, 6), float32])
    -> Tuple[Tensor[(2, 2), float32], Tensor[(2, 4), float32]] {
  %0 = meta.relay.Constant(id=0) # ty=Tensor[(2,), float32]
  %1 = fn(%p0: Tensor[(2, 6), float32], %p1: Tensor[(2,), float32]) -> Tensor[(2, 2), float32] {
    %2 = slice_axis(%p0, meta.relay.attrs.SliceAxisAttrs(id=1)) # ty=Tensor[(2, 2), float32]
    %3 = multiply(%2, %p1) # ty=Tensor[(2, 2), float32]
    %3
  }
  %4 = %1(%x, %0) # ty=Tensor[(2, 2), float32]
  %5 = slice_axis(%x, meta.relay.attrs.SliceAxisAttrs(id=2)) # ty=Tensor[(2, 4), float32]
  %6 = add(%5, -0.5f)
  (%4, %6)
}
Sign in to comment }
"""

LATE = """\
#[version = "0.0.5"]
type List[A] { Cons(A, List[A]), Nil, }
def @hd[A](%xs: List[A]) -> A { match? (%xs) { Cons(%x, _) => %x, } }
def @halves(%a.0: Tensor[(?, 6), float32], Primitive=1, hash="}") {
  split(%a.0, indices_or_sections=2, axis=1) /* ty=(Tensor[(?, 3), float32], Tensor[(?, 3), float32]) */
}
def @main(%in::x: Tensor[(?, 6), float32] /* ty=Tensor[(?, 6), float32] span=a:0:0 */) {
  let %pair = @halves(%in::x);
  %0 = subtract(%pair.1, %pair.0) /* a comment */ /* ty=Tensor[(?, 3), float32] span=b:0:0 */;
  %1 = shape_of(%0, dtype="int64");
  %2 = (%1, %1);
  %3 = concatenate(%2);
  %4 = strided_slice(%3, begin=[1], end=[3], strides=[1]);
  dyn.reshape(%0, %4, newshape=[])
}
"""

LOOP = """\
def @main(%x: Tensor[(2), float32], %n: int32) {
  %9 = (
    let %loop: fn (int32, Tensor[(2), float32]) -> (int32, Tensor[(2), float32]) = fn (%i: int32, %a) {
      %0 = less(%i, %n);
      if (%0) {
        %1 = sum(%a);
        %2 = greater(%1, 10f);
        %3 = if (%2) { subtract(%a, 1f) } else { multiply(%a, 2f) };
        %loop(add(%i, 1), %3)
      } else {
        (%i, %a)
      }
    };
    %loop
  );
  %10 = %9(0, %x);
  %10.1
}
"""

X = np.arange(12, dtype=np.float32).reshape(2, 6)
WEIGHTS = {"const_0": [2, 3]}


def run(text, *arrays, **options):
    return [array.tolist() for array in gw.interpret(gw.loads(text, **options), *arrays)]


def test_omitted_slices_lie_end_to_end_through_calls():
    assert run(EARLY, X, weights=WEIGHTS) == [(X[:, :2] * [2, 3]).tolist(), (X[:, 2:] - 0.5).tolist()]
    assert gw.loads(EARLY).notes[1].endswith("assumed axis=1, begin=2, end=6")


@pytest.mark.parametrize("attributes", [{1: {"begin": 3}}, {"1": {"axis": -1, "begin": -3, "end": -1}}])
def test_an_override_moves_only_its_own_slice(attributes):
    assert run(EARLY, X, weights=WEIGHTS, attributes=attributes) == [
        (X[:, 3:5] * [2, 3]).tolist(),
        (X[:, 2:] - 0.5).tolist(),
    ]


def test_outputs_reach_inside_functions():
    assert run(EARLY, X, outputs=["%2"]) == [X[:, :2].tolist()]


def test_nodes_know_their_origin():
    assert (None, 7, "multiply", "3") in [node.origin for node in gw.loads(EARLY).body.nodes]


@pytest.mark.parametrize("rows", [1, 2])
def test_late_syntax_with_a_variable_batch(rows):
    x = X[:rows] ** 2
    assert run(LATE, x) == [(x[:, 3:] - x[:, :3]).reshape(3, rows).tolist()]


def test_choosing_a_function():
    assert run(LATE, X, function="halves") == [X[:, :3].tolist(), X[:, 3:].tolist()]


def test_a_log_of_two_modules():
    text = "before:\ndef @main(%x: int32) { add(%x, 1) }\nafter:\ndef @main(%x: int32) { add(%x, 2) }"
    assert (run(text, 5), run(text, 5, function="main#2")) == ([6], [7])
    assert "main#2" in gw.loads(text).notes[0]


@pytest.mark.parametrize(("steps", "expected"), [(0, [1, 2]), (2, [4, 8]), (4, [6, 14])])
def test_recursion_as_a_loop(steps, expected):
    assert run(LOOP, np.float32([1, 2]), steps) == [expected]


def test_shapes_that_the_source_lacks():
    text = "fn (%a, %b, %unused) { add(add(%a, %b), meta[relay.Constant][3]) }"
    with pytest.raises(gw.InputError, match="no shape for a, b\n"):
        gw.loads(text)
    graph = gw.loads(text, shapes={"a": (2,), "b": (2,)})
    assert (list(graph.inputs), graph.missing["const_3"].shape, len(graph.notes)) == (["a", "b"], (), 2)


def test_a_misfit_names_the_constants_that_were_taken_as_scalars():
    text = "fn (%x: Tensor[(2, 6), float32]) { nn.dense(force_cast(%x), meta[relay.Constant][3]) }"
    with pytest.raises(gw.Error, match="no shape for const_3"):
        gw.loads(text)
    assert run(text, X, weights={"const_3": np.ones((1, 6))}) == [[[15], [51]]]


@pytest.mark.parametrize(
    ("old", "new", "error", "message", "line"),
    [
        ("add(%5,", "add(%55,", gw.ReadError, "%55 is not defined", 12),
        ("%p1) # ty=Tensor[(2, 2)", "%p1) # ty=Tensor[(2, 3)", gw.ReadError, r"printed type is float32\[2, 3\]", 7),
        ("-0.5f)", "-0.5f, axis=1)", gw.UnsupportedError, "add with axis", 12),
        ("-0.5f)", "-0.5f))", gw.ReadError, "did not expect", 12),
        ("%1(%x, %0)", "%1(%x)", gw.ReadError, "takes 2 arguments", 10),
        ("add(%5, -0.5f)", "fft(ifft(%5))", gw.UnsupportedError, r"fft \(line 12\), ifft \(line 12\)", 12),
        ("add(%5, -0.5f)", "cumsum(%5, meta[relay.attrs.ScanopAttrs][0])", gw.InputError, "attributes=", 12),
    ],
)
def test_bad_dumps(old, new, error, message, line):
    with pytest.raises(error, match=message) as caught:
        gw.loads(EARLY.replace(old, new))
    assert caught.value.where.line == line


def test_a_dump_cut_off_anywhere():
    for end in range(EARLY.index("%x") + 2, EARLY.index("}\nSign")):
        with pytest.raises(gw.ReadError, match="cut off") as caught:
            gw.loads(EARLY[:end])
        assert caught.value.where.line == EARLY[:end].rstrip().count("\n") + 1


@pytest.mark.parametrize("text", [EARLY, LATE, LOOP], ids=["early", "late", "loop"])
def test_damage_gives_a_graph_or_a_remedy(text):
    for variant in damaged(text, 300):
        try:
            assert isinstance(gw.loads(variant), gw.Graph)
        except gw.Error as error:
            assert error.remedy


def test_the_reference_ssd():
    path = shared("dumps/ssd512.txt")
    graph = gw.load(path)
    assert [type.shape for type in graph.outputs.values()] == [(1, 100, 1), (1, 100, 1), (1, 100, 4)]
    assert len(graph.missing) == 195 and next(iter(graph.missing)) == "const_0"
    assumed = {int(note.split()[1]): note.partition("assumed ")[2] for note in graph.notes}
    slices = {183: (2, 0, 1), 202: (2, 1, 21), 245: (1, 0, 100), 246: (2, 0, 1), 247: (2, 1, 2), 248: (2, 2, 6)}
    slices |= {203 + n: (2, n // 2, n // 2 + 1) for n in range(40)}
    assert assumed == {
        **{id: "axis={}, begin={}, end={}".format(*place) for id, place in slices.items()},
        **dict.fromkeys(range(196, 202), "axes=[2, 3]"),
        243: "score_threshold=0.01",
        244: "iou_threshold=0.45, top_k=400, force_suppress=False, invalid_to_bottom=True",
    }
    changed = gw.load(path, attributes={244: {"top_k": 50}})
    assert [node.attrs["k"] for node in changed.body.nodes if node.op.name == "top_k"] == [50]


@pytest.mark.parametrize(
    "name",
    [
        *("3la_resnet50_tf", "cutlass_resnet50_partitioned", "glenside_mobilenet", "glenside_ssd_r34"),
        *("pytorch_swin_fused", "pytorch_while_loop_if", "v001_resnet18_def_main", "v001_resnet18_folded"),
    ],
)
def test_typed_dumps_from_the_wild_agree_with_their_printed_types(name):
    assert gw.load(shared(f"corpus/relay/{name}.relay")).outputs


def test_device_marks_are_ignored_with_a_note():
    device = "VirtualDevice(device_type=2, target=Target(id=5e0, kind='cuda', keys={'gpu'}, attrs={'arch': \"sm)\"}))"
    text = f"""def @main(%x {{virtual_device={device}}}: int32, params={{"a": 1}}, virtual_device={device}) {{
      %0 = on_device(negative(%x), virtual_device={device}, constrain_result=True);
      device_copy(%0, meta[relay.attrs.DeviceCopyAttrs][0]) /* ty=int32 span=a*b:0:0 */
    }}"""
    assert run(text, 3) == [-3]
    assert gw.loads(text).notes == ("the dump assigns values to devices; that is ignored",)


@pytest.mark.parametrize("result", ["multiply(%0, %y)\nThat is all.", "fn (%z: int32) {\n  multiply(%x, %y)\n}"])
def test_an_expression_is_a_function_of_its_free_variables(result):
    middle = "%0 = add(%x, %x);\n" if result.startswith("multiply") else ""
    text = f"v0.0.4\nfree_var %x: int32;\n{middle}free_var %y: int32 /* ty=int32 */;\n{result}"
    assert run(text, *[3, 5, 0][: len(gw.loads(text).inputs)]) == [30 if middle else 15]


@pytest.mark.parametrize("name", ["/conv/Conv_output_0", "serving_default_x:0", "aten::add_0.weight", "a/b;c/d"])
def test_names_from_other_frameworks(name):
    assert list(gw.loads(f"def @main(%{name}: int32) {{ negative(%{name}) }}").inputs) == [name]


def test_a_loop_whose_value_grows():
    text = """def @main(%x: Tensor[(1), int32]) {
      let %f = fn (%i: int32, %a: Tensor[(?), int32]) {
        if (less(%i, 3)) { %f(add(%i, 1), concatenate((%a, add(%x, %i)))) } else { %a }
      };
      %f(0, %x)
    }"""
    assert run(text, np.int32([7])) == [[7, 7, 8, 9]]


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("pytorch_detr", r"CumsumAttrs\[0\] \(cumsum, line 803\), CumsumAttrs\[1\]"),
        ("pytorch_yolov5_nms", "comes from const_27"),
        ("pytorch_maskrcnn_untyped", r"no shape for const_0, const_1, .* ROIAlignAttrs\[3\]"),
        ("v001_vta_quantized", "no shape for const_2, .*, const_39,"),
    ],
)
def test_a_refusal_lists_what_the_dump_lacks(name, lacking):
    with pytest.raises(gw.Error, match=lacking):
        gw.load(shared(f"corpus/relay/{name}.relay"))


def packed_weights(text):
    """The types of VTA's filters and biases, from each convolution's attributes. Channels double in four stages."""
    shapes = {}
    convolution = r"conv2d\(%\d+, meta\[relay.Constant\]\[(\d+)\],(.*)channels=(\d+), kernel_size=\[(\d)"
    for id, options, channels, taps in re.findall(convolution, text):
        outputs = int(channels) // 16
        inputs = outputs // 2 if "strides=[2, 2]" in options else outputs
        shapes[f"const_{id}"] = (outputs, inputs, int(taps), int(taps), 16, 16), "int8"
        shapes[f"const_{int(id) + 1}"] = (outputs, 1, 1, 1, 16), "int32"
    return shapes


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["pytorch_detr", "pytorch_yolov5_nms", "v001_vta_quantized", "tflite_kws_qnn"])
def test_an_incomplete_dump_runs_once_given_what_it_lacks(name):
    text = shared(f"corpus/relay/{name}.relay").read_text()
    text = text.replace("greater(%601, 0.05f", "greater(%601, 0.42f")  # random weights would pass 500,000 boxes
    given = {
        "pytorch_detr": {"attributes": {"CumsumAttrs[0]": {"axis": 1}, "CumsumAttrs[1]": {"axis": 2}}},
        "pytorch_yolov5_nms": {"weights": {"const_26": np.int32([0]), "const_27": np.int32([1])}},
        "v001_vta_quantized": {"shapes": packed_weights(text)},
    }
    graph = gw.loads(text, **given.get(name, {}))
    graph = graph.bind(gw.stand_ins(graph))
    inputs = random_inputs(graph)
    for found, wanted in zip(gw.compile(graph, threads=1)(inputs), gw.interpret(graph, inputs), strict=True):
        assert_close(found, wanted, 1e-3)


@pytest.mark.parametrize(("x", "expected"), [(3, 6), (-3, -12)])
def test_a_value_that_is_printed_in_a_branch_and_used_after_it(x, expected):
    text = "fn (%x: int32) { %1 = if (less(%x, 0)) { %0 = add(%x, %x); %0 } else { 0 }; add(%0, %1) }"
    assert run(text, x) == [expected]


@pytest.mark.parametrize("name", ["x[0]", "a/b;Model/c", "a$b", "aten::add_0.x"])
def test_a_dump_with_unusual_names_and_marks(name):
    scope = "SEScope(device_type=1, target=Target(kind='llvm', keys={'cpu'}, attrs={'link-params': (bool)0}))"
    graph = gw.loads(
        f"""def @npu-a_0[A](%p: A) -> A {{ negative(%p) }}
        def @main(%{name}: Tensor[(int64(2)), float32], link-params=0, param_se_scopes=[{scope}, {scope}]) {{
          @npu-a_0(%{name})
        }}"""
    )
    assert gw.interpret(graph, {name: np.float32([1, -2])})[0].tolist() == [-1, 2]


@pytest.mark.exhaustive
def test_a_detector_runs_once_given_its_constants():
    """The constants are torchvision's: a normalisation, anchors, counts, and the starts and steps of slices."""
    weights = {0: np.float32([0.485, 0.456, 0.406]), 1: np.float32([0.229, 0.224, 0.225])}
    anchors = np.float32([[-2, -1, 2, 1], [-2, -2, 2, 2], [-1, -2, 1, 2]])
    weights |= {8 + 7 * level: anchors * 8 * 2**level for level in range(5)}
    weights |= {40 + level: np.int64([1, 120000 // 4**level]) for level in range(4)}
    slices = dict.fromkeys([*range(50, 122, 2), 125], ([0, 0], [1, 1]))
    slices |= dict.fromkeys([44, 48, 70, 74, 80, 90, 94, 100, 129, 133], ([0], [1]))
    slices |= {id: ([0, start], [1, 4]) for start, id in enumerate([64, 84, 78, 98])}
    slices |= {102: ([0, 0, 0], [1, 1, 2]), 104: ([0, 0, 1], [1, 1, 2]), 106: ([0, 0, 0], [1, 1, 1])}
    slices |= {108: ([0, 1, 0], [1, 1, 1]), 112: ([0, 1], [1, 1]), 127: ([0, 1], [1, 1])}
    weights |= {id + at: np.int64(vector) for id, pair in slices.items() for at, vector in enumerate(pair)}
    pools = {f"ROIAlignAttrs[{at}]": {"spatial_scale": 0.25 / 2**at} for at in range(4)}
    graph = gw.load(
        shared("corpus/relay/pytorch_maskrcnn_untyped.relay"),
        {f"const_{id}": array for id, array in weights.items()},
        attributes={key: {"pooled_size": [7, 7], "sample_ratio": 2, **scale} for key, scale in pools.items()},
    )
    random = np.random.default_rng(0)

    def drawn(name, shape):
        if len(shape) == 1:
            return np.full(shape, 0.0 if name.endswith(("bias", "mean")) else 0.5)
        return random.normal(size=shape) / np.sqrt(np.prod(shape[1:])) * (30 if "cls_score" in name else 1)

    inputs = {name: drawn(name, type.shape).astype("float32") for name, type in graph.inputs.items()}
    boxes, scores, labels = gw.interpret(graph, inputs)
    assert 0 < len(boxes) <= 100 and 0 <= boxes.min() <= boxes.max() <= 300
    assert scores.tolist() == sorted(scores, reverse=True) and scores.min() > 0.05 and set(labels) <= set(range(1, 91))
