import contextlib

import numpy as np
import pytest

import graphweld as gw
from graphweld.synthetic import random_inputs
from tests.formats.damage import damaged
from tests.graphs import assert_close, normal, shared

AFFINE = """\
graph(%x : Float(2, 3, strides=[3, 1], requires_grad=0, device=cpu)):
  %w : Float(3, 4) = prim::Constant[value=<Tensor>]()
  %3 : Float(4) = prim::Constant[value=<Tensor>]()
  %one : int = prim::Constant[value=1]()
  %product : Float(2, 4) = aten::mm(%x, %w) # model.py:3:0
  %y : Float(2, 4) = aten::add(%product, %3, %one), scope: __module.head
  return (%y)
"""

FUSED = """\
graph(%x : Float(2, 4)
      %y : Float(2, 2)) {
  %2 : Float(2, 2), %3 : Float(2, 2) = prim::DifferentiableGraph_0(%x, %y)
  %4 : Float(2, 2) = prim::FusionGroup_0(%2)
  return (%4, %3);
}
with prim::DifferentiableGraph_0 = graph(%0 : Float(2, 4)
      %1 : Float(2, 2)) {
  %2 : Float(2, 2), %3 : Float(2, 2) = prim::FusionGroup_0(%1, %0)
  %4 : int[] = aten::size(%0)
  return (%2, %3, %4);
}
with prim::FusionGroup_0 = graph(%0 : Float(2, 2)
      %1 : Float(2, 4)) {
  %2 : Float(2!, 2), %3 : Float(2!, 2) = prim::ConstantChunk[chunks=2, dim=1](%1)
  %4 : Float(2, 2) = aten::mul(%2, %0)
  %5 : Float(2, 2) = aten::add[alpha={3}](%3, %0)
  return (%4, %5);
}
with prim::FusionGroup_0 = graph(%0 : Float(2, 2)) {
  %1 : Float(2, 2) = aten::tanh(%0)
  return (%1);
}
"""

LOOP = """\
graph(%self : __torch__.Net, %pair : (Float(*, 3), int)):
  %go : bool = prim::Constant[value=1]()
  %x : Tensor, %count : int = prim::TupleUnpack(%pair)
  %inner : __torch__.Scale = prim::GetAttr[name="inner"](%self)
  %factor : Tensor = prim::GetAttr[name="factor"](%inner)
  %y : Tensor = prim::Loop(%count, %go, %x)
    block0(%step : int, %a : Tensor):
      %b : Tensor = aten::mul(%a, %factor)
      -> (%go, %b)
  return (%y)
"""


def test_missing_constants_are_listed_in_order_and_can_be_bound():
    graph, x, w, bias = gw.loads(AFFINE), normal(2, 3), normal(3, 4), normal(4)
    assert [(name, type.shape) for name, type in graph.missing.items()] == [("w", (3, 4)), ("const_3", (4,))]
    with pytest.raises(gw.InputError, match=r"(?s)w: float32\[3, 4\], const_3.*--random"):
        gw.interpret(graph, x)
    assert_close(gw.interpret(graph.bind({"w": w, "const_3": bias}), x)[0], x @ w + bias)


def test_outputs_may_be_intermediate():
    x, w = normal(2, 3), normal(3, 4)
    assert_close(gw.interpret(gw.loads(AFFINE, {"w": w}, outputs=["product"]), x)[0], x @ w)


def test_printed_tensors_are_read_with_their_scale_and_a_note():
    graph = gw.loads("""graph():
      %c : Float(2, 2) = prim::Constant[value=0.01 *  1.5 -2.0  3.0  4.0 [ CPUFloatType{2,2} ]]()
      return (%c)""")
    assert_close(gw.interpret(graph)[0], np.float32([[0.015, -0.02], [0.03, 0.04]]))
    assert "few digits" in graph.notes[0]


def test_nested_subgraphs_may_share_a_name():
    x, y = normal(2, 4), normal(2, 2)
    first, second = gw.interpret(gw.loads(FUSED), x, y)
    assert_close(first, np.tanh(x[:, :2] * y))
    assert_close(second, x[:, 2:] + 3 * y)


def test_tuple_inputs_open_sizes_and_attributes():
    graph = gw.loads(LOOP)
    assert list(graph.inputs) == ["pair.0", "pair.1"]
    assert any("inner.factor" in note and "scalar" in note for note in graph.notes)
    for rows, count in ((1, 0), (5, 3)):
        x = normal(rows, 3)
        assert_close(gw.interpret(graph.bind({"inner.factor": np.float32(2)}), x, np.int64(count))[0], x * 2**count)


def test_list_optional_and_scalar_inputs():
    text = """graph(%parts : Tensor[], %weight : Tensor?, %axis : int, %label : str):
      %whole : Tensor = aten::cat(%parts, %axis)
      %sizes : int[] = aten::size(%whole)
      %y : Tensor = aten::layer_norm(%whole, %sizes, %weight)
      return (%y)"""
    graph = gw.loads(text, {"axis": np.int64(0)}, {"parts.0": (1,), "parts.1": (1,)})
    assert ["weight" in graph.notes[0], "label" in graph.notes[1]] == [True, True]
    assert_close(gw.interpret(graph, np.float32([10]), np.float32([30]))[0], np.float32([-1, 1]))


def test_an_assigned_attribute_is_read_back():
    text = """graph(%self : __torch__.Net, %x : Float(2)):
       = prim::SetAttr[name="last"](%self, %x)
      %last : Tensor = prim::GetAttr[name="last"](%self)
      return (%last)"""
    graph = gw.loads(text, {"last": np.zeros(2)})
    assert_close(gw.interpret(graph, normal(2))[0], normal(2))


def test_attributes_and_constants_that_are_written_carry_over():
    text = """graph(%self : __torch__.Net, %x : Float(2)):
      %one : int = prim::Constant[value=1]()
      %steps : Float() = prim::Constant[value={100}]()
      %stepped : Float() = aten::add_(%steps, %one, %one)
      %before : Float(2) = prim::GetAttr[name="last"](%self)
       = prim::SetAttr[name="last"](%self, %x)
      %calls : int = prim::GetAttr[name="calls"](%self)
      %more : int = aten::add(%calls, %one)
       = prim::SetAttr[name="calls"](%self, %more)
      return (%before, %more, %stepped)"""
    absent = gw.loads(text)
    assert list(absent.missing) == list(gw.stand_ins(absent)) == ["last", "calls"]
    values = {"last": np.zeros(2), "calls": 5}
    for graph in (gw.loads(text, values), absent.bind(values)):
        state = {}
        calls = [[y.max() for y in gw.interpret(graph, [n, n], state=state)] for n in (1, 2, 3)]
        assert calls == [[0, 6, 101], [1, 7, 102], [2, 8, 103]]


def test_a_graph_is_chosen_by_number_or_title():
    text = f"Before:\n{AFFINE}\nAfter fusion:\n{FUSED}"
    assert "2 graphs" in gw.loads(text).notes[0]
    for function in ("1", "fusion"):
        assert list(gw.loads(text, function=function).inputs) == ["x", "y"]
    with pytest.raises(gw.InputError, match=r"number: 0 \(line 2: Before\), 1 "):
        gw.loads(text, function="2")


@pytest.mark.parametrize(
    ("text", "old", "new", "line", "message"),
    [
        (AFFINE, "(%x, %w)", "(%x, %v)", 5, "%v is not defined"),
        (AFFINE, "return (%y)", "return (%z)", 7, "%z is not defined"),
        (LOOP, "return (%y)", "return (%b)", 10, "%b is not defined"),
        (AFFINE, "%y : Float(2, 4)", "%y : Float(2, 5)", 6, r"is float32\[2, 5\], but the value is float32\[2, 4\]"),
        (AFFINE, "%y : Float", "%y : Double", 6, "printed type is float64"),
        (AFFINE, "%y : Float(2, 4)", "%y : int", 6, "printed type is int"),
        (AFFINE, "Float(3, 4)", "Float(2, 4)", 5, r"\[2, 3\].*\[2, 4\]"),
        (AFFINE, "(%x, %w)", "(%x)", 5, "mm cannot take"),
        (AFFINE, "(%x, %w)", "(%x %w)", 5, "did not expect '%w"),
        (AFFINE, "%3, %one)", "%3, %one", 7, "did not expect"),
        (FUSED, "chunks=2", "chunks=4", 15, "2 results are printed, but the operation gives 4"),
        (FUSED, "aten::tanh", "aten::tan_h", 21, "aten::tan_h"),
        (LOOP, "aten::mul", "custom::mul", 8, "custom::mul"),
        (LOOP, "aten::mul", 'prim::CallMethod[name="forward"]', 8, "inlined_graph"),
        (LOOP, "Float(*, 3)", "Tensor", 1, "no shape for pair.0"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_errors_give_the_place_and_a_remedy(text, old, new, line, message):
    with pytest.raises(gw.Error, match=f"(?s){message}") as caught:
        gw.loads(text.replace(old, new))
    assert caught.value.where.line == line
    assert caught.value.remedy


def test_a_given_type_must_agree_with_the_printed_one():
    with pytest.raises(gw.InputError, match="the source says float64"):
        gw.loads("graph(%x : Double(2)):\n  return (%x)", shapes={"x": ((2,), "float32")})


def test_unknown_operations_are_listed_at_once():
    text = FUSED.replace("aten::tanh", "^Hook(Net(\n  (a): ReLU()))").replace("aten::size", "my::size")
    with pytest.raises(gw.UnsupportedError, match=r"my::size \(line 10\), python::Hook \(line 21\), aten::mull"):
        gw.loads(text.replace("aten::mul", "aten::mull"))


@pytest.mark.parametrize("text", [AFFINE, FUSED, LOOP], ids=["affine", "fused", "loop"])
def test_every_cut_is_reported(text):
    for end in range(text.index("%") + 1, text.rindex(")"), 3):
        with pytest.raises(gw.ReadError, match="cut off"):
            gw.loads(text[:end])


@pytest.mark.parametrize("text", [AFFINE, FUSED, LOOP], ids=["affine", "fused", "loop"])
def test_damage_gives_a_graph_or_an_error(text):
    refused = 0
    for copy in damaged(text, 200):
        refused += 1
        with contextlib.suppress(gw.Error):
            gw.loads(copy)
            refused -= 1
    assert refused > 50


@pytest.mark.parametrize(
    ("name", "shapes", "result"),
    [
        ("2017_lstm_uses_annotations", {}, (3, 20)),
        ("2018_batchnorm", {}, (2, 2, 2, 2)),
        ("2018_iou_diffgraph_notebook", {"h1": (8,)}, (8,)),
        ("2018_loop_unrolling_nested", {"x": ((), "int64")}, ()),
        ("2020_loop_with_if", {"inp.1": (3, 4)}, (3, 4)),
        ("2022_bladedisc_slice_like_multi", {}, (7, 768, 512)),
    ],
)
def test_public_dumps_run(name, shapes, result):
    graph = gw.load(shared(f"corpus/torchscript/{name}.txt"), shapes=shapes)
    assert gw.interpret(graph, random_inputs(graph))[0].shape == result


@pytest.mark.exhaustive
@pytest.mark.parametrize("requires_grad", [False, True])
def test_what_the_profiling_executor_ran(requires_grad):
    torch = pytest.importorskip("torch")
    function = torch.jit.CompilationUnit("def f(a, b):\n    return ((a @ b) * a + b).tanh() * 2\n").f
    a, b = normal(4, 4), normal(4, 4, seed=1)
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    with torch.jit.fuser("fuser1"):
        for _ in range(4):
            function(torch.tensor(a, requires_grad=requires_grad), torch.tensor(b))
        text = str(torch.jit.last_executed_optimized_graph())
    assert "Check[" in text
    graph = gw.loads(text, shapes={"a.1": (4, 4), "b.1": (4, 4)})
    assert_close(gw.interpret(graph, a, b)[0], np.tanh((a @ b) * a + b) * 2)


def test_each_printed_matrix_has_its_own_scale():
    value = "(1,.,.) = 0.01 * 5 7 (2,.,.) = 2 3 [ CPUFloatType{2,1,2} ]"
    graph = gw.loads(f"graph():\n  %t : Tensor = prim::Constant[value={value}]()\n  return (%t)")
    assert_close(gw.interpret(graph)[0], np.array([[[0.05, 0.07]], [[2, 3]]], np.float32))


def test_class_types_stages_bailouts_futures_and_dictionaries():
    text = """graph(%self : ClassType<Net>, %x : Float(2)):
      %template : int = prim::BailoutTemplate_0()
      %checked : Float(2) = prim::BailOut[index=0](%template, %x, %self)
      %head : ClassType<Scale> = prim::GetAttr[name="head"](%self)
      %w : Tensor = prim::GetAttr[name="w"](%head)
      -------- stage 1 --------
      %later : Future[Tensor] = prim::fork_0(%checked)
      %y : Tensor = aten::wait(%later)
      %axis : int = prim::Constant[value=0]()
      %both : Tensor = prim::VarConcat(%y, %w, %axis)
      %found : Dict(int, Tensor) = prim::DictConstruct()
       = aten::_set_item(%found, %axis, %both)
      %entries : (int, Tensor)[] = aten::items(%found)
      %keys : int[] = aten::keys(%found)
      %values : Tensor[] = aten::values(%found)
      return (%values, %keys, %entries)
    with prim::fork_0 = graph(%a : Tensor):
      %b : Tensor = aten::neg(%a)
      return (%b)"""
    x, w = normal(2), normal(3)
    both = [*-x, *w]
    assert [result.tolist() for result in gw.interpret(gw.loads(text, {"head.w": w}), x)] == [both, 0, 0, both]


def test_a_batched_loop_of_2018_subtracts_until_it_is_below():
    arrays = [np.float32([7.5]), np.uint8([1]), np.uint8([]), np.float32([2]), np.uint8([1]), np.uint8([])]
    names = [f"{operand}_{part}" for operand in ("a.1", "b") for part in ("data", "mask", "dims")]
    shapes = {name: (x.shape, x.dtype) for name, x in zip(names, arrays)}
    graph = gw.load(shared("corpus/torchscript/2018_batched_while.txt"), shapes=shapes)
    assert gw.compile(graph)(*arrays)[0].tolist() == [1.5]


SCALED = """graph(%x : {0}(2)):
  %c : {0}({1}) = prim::Constant[value={2}]()
  %y : {0}(2) = aten::mul(%x, %c)
  return (%y)"""


def test_integers_that_the_printer_rounded_are_missing():
    text = SCALED.format("Long", 2, "1.23457e+08 5 [ CPULongType{2} ]")
    assert list(gw.loads(text).missing) == ["c"]
    assert gw.interpret(gw.loads(text, {"c": [123456789, 5]}), [1, 2])[0].tolist() == [123456789, 10]


@pytest.mark.parametrize(("number", "is_noted"), [("{0.333333}", True), ("{0.125}", False)])
def test_a_number_that_may_have_lost_digits_is_noted(number, is_noted):
    assert any("six digits" in note for note in gw.loads(SCALED.format("Float", "", number)).notes) == is_noted


def test_training_can_be_given():
    text = """graph(%self : __torch__.M, %x : Float(2)):
      %training : bool = prim::GetAttr[name="training"](%self)
      %y : Tensor = aten::mul(%x, %training)
      return (%y)"""
    assert gw.loads(text).notes == ("training is taken as False",)
    assert gw.interpret(gw.loads(text, {"training": True}), [1.0, 2.0])[0].tolist() == [1, 2]
