import contextlib

import numpy as np
import pytest

import graphweld as gw
from tests.formats.damage import damaged
from tests.graphs import assert_close, normal

NODES = """\
graph():
    %x : [num_users=1] = placeholder[target=x]
    %unused : [num_users=0] = placeholder[target=unused]
    %head_weight : [num_users=1] = get_attr[target=head.weight]
    %mm : [num_users=1] = call_function[target=torch.ops.aten.mm.default](args = (%x, %head_weight), kwargs = {})
    %to : [#users=1] = call_method[target=to](args = (%mm,), kwargs = {device: cuda:0})
    %cpu : [num_users=1] = call_function[target=operator.mul](args = (%to, 2), kwargs = {})
    return (cpu, None)
"""

CODE = """\
class <lambda>(torch.nn.Module):
    def forward(self, size: "Sym(s0)", x: "f32[s0, 3][3, 1]cuda:0", shift: f32[s0, 1], scale: f32[]):
        # File: model.py:3, code: return (x @ self.head.weight)
        head_weight: "f32[3, 4]" = getattr(self, "head").weight
        mm: "f32[s0, 4]" = torch.ops.aten.mm.default(
            x, head_weight
        );  x = head_weight = None
        mm += shift;  iadd = mm;  mm = shift = None
        count: "Sym(4*s0)" = size * 4
        view: "f32[4*s0]" = iadd.view(count);  iadd = count = None
        mul: "f32[4*s0]" = view * scale;  view = scale = None
        return (mul,)
"""
SHAPES = {"x": (2, 3), "head.weight": (3, 4)}


def test_node_form():
    x, w = normal(2, 3), normal(3, 4)
    graph = gw.loads(NODES, shapes=SHAPES)
    assert (list(graph.inputs), list(graph.missing), list(graph.outputs)) == (["x"], ["head.weight"], ["cpu"])
    assert "unused" in graph.notes[0]
    assert_close(gw.interpret(graph.bind({"head.weight": w}), x)[0], x @ w * 2)


def test_code_form_keeps_its_sizes_variable():
    w = normal(3, 4)
    graph = gw.loads(CODE, {"head.weight": w})
    assert list(graph.inputs) == ["x", "shift", "scale"]
    for rows in (1, 5):
        x, shift = normal(rows, 3), normal(rows, 1)
        assert_close(gw.interpret(graph, x, shift, np.float32(3))[0], ((x @ w + shift) * 3).ravel())


def test_one_given_shape_fixes_a_symbol_everywhere():
    graph = gw.loads(CODE, shapes=SHAPES)
    assert (graph.inputs["shift"].shape, graph.outputs["mul"].shape) == ((2, 1), (8,))


@pytest.mark.parametrize("text", [NODES, CODE], ids=["nodes", "code"])
def test_the_graph_is_found_after_its_own_source(text):
    source = "class Net(nn.Module):\n    def forward(self, z):\n        return z.exp() + 1\n\nIt prints:\n"
    assert next(iter(gw.loads(f"{source}{text}Why is it slow?", shapes=SHAPES).inputs)) == "x"


def test_a_graph_is_chosen_by_number_or_title():
    text = f"Forward\n{NODES}\nBackward\n{NODES.replace('(cpu, None)', '(mm,)')}"
    assert "2 graphs" in gw.loads(text, shapes=SHAPES).notes[0]
    for function in ("1", "Backward"):
        assert list(gw.loads(text, shapes=SHAPES, function=function).outputs) == ["mm"]


def test_every_missing_shape_is_named():
    with pytest.raises(gw.InputError, match="no shape for x, unused"):
        gw.loads(NODES.replace("(%to, 2)", "(%to, %unused)"))
    with pytest.raises(gw.Error, match=r"no shape for head.weight, so"):
        gw.loads(NODES, shapes={"x": (2, 3)})


@pytest.mark.parametrize(
    ("text", "old", "new", "line", "message"),
    [
        (NODES, "(%x, ", "(%z, ", 5, "%z is not defined"),
        (NODES, "(cpu, None)", "(gpu,)", 8, "%gpu is not defined"),
        (NODES, "(%to, 2)", "(%to 2)", 7, "cannot read"),
        (NODES, "(%to, 2)", "(%to, open(name))", 7, "is not a value"),
        (NODES, "(%x, %head_weight)", "(%x, %x)", 5, r"\[2, 3\]"),
        (NODES, "call_method[target=to]", "call_module[target=fc]", 6, "torch.export"),
        (NODES, "device: cuda:0", "colour: 3", 6, "colour"),
        (CODE, "view * scale", "view * offset", 11, "offset is not defined"),
        (CODE, '"f32[s0, 4]"', '"f32[s0, 5]"', 5, r"printed type is float32\[\?, 5\]"),
        (CODE, '"f32[s0, 4]"', '"i64[s0, 4]"', 5, "printed type is int64"),
        (CODE, '"f32[s0, 4]"', '"c64[s0, 4]"', 5, "c64 is not supported"),
        (CODE, "view(count)", "view(count", 10, "cannot read"),
        (CODE, "size * 4", "__import__('os').getpid()", 9, "unsupported operations"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_errors_give_the_place_and_a_remedy(text, old, new, line, message):
    with pytest.raises(gw.Error, match=f"(?s){message}") as caught:
        gw.loads(text.replace(old, new), shapes=SHAPES)
    assert caught.value.where.line == line
    assert caught.value.remedy


def test_unknown_operations_are_listed_at_once():
    with pytest.raises(gw.UnsupportedError, match=r"aten.mn.default \(line 5\), my.mul \(line 7\)"):
        gw.loads(NODES.replace("aten.mm", "aten.mn").replace("operator", "my"))


@pytest.mark.parametrize("text", [NODES, CODE], ids=["nodes", "code"])
def test_every_cut_is_reported(text):
    for end in range(text.index("\n", 40), text.rindex(")")):
        with pytest.raises(gw.ReadError, match="cut off"):
            gw.loads(text[:end], shapes=SHAPES)


@pytest.mark.parametrize("text", [NODES, CODE], ids=["nodes", "code"])
def test_damage_gives_a_graph_or_an_error(text):
    refused = 0
    for copy in damaged(text, 300):
        refused += 1
        with contextlib.suppress(gw.Error):
            gw.loads(copy, shapes=SHAPES)
            refused -= 1
    assert refused > 50


def test_a_delegate_holds_its_graph_and_its_weights():
    text = """graph():
      %x : [num_users=1] = placeholder[target=x]
      %lowered_module_0 : [num_users=1] = get_attr[target=lowered_module_0]
        backend_id: XnnpackBackend
        lowered graph():
          %p_w : [num_users=1] = placeholder[target=p_w]
          %x : [num_users=1] = placeholder[target=x]
          %mm : [num_users=1] = call_function[target=edge._ops.aten.mm.default](args = (%x, %p_w), kwargs = {})
          return (mm,)
      %all : [num_users=1] = call_function[target=executorch_call_delegate](args = (%lowered_module_0, %x), kwargs = {})
      %getitem : [num_users=1] = call_function[target=operator.getitem](args = (%all, 0), kwargs = {})
      return (getitem,)"""
    x, w = normal(2, 3), normal(3, 4)
    assert_close(gw.interpret(gw.loads(text, {"p_w": w}, {"x": x.shape}), x)[0], x @ w)
    with pytest.raises(gw.Error, match="no shape for p_w"):
        gw.loads(text, shapes={"x": x.shape})


def test_as_strided_follows_the_printed_strides():
    text = """def forward(self, x: "f32[2, 3][1, 2]cpu"):
        y: "f32[2, 2][2, 1]cpu" = torch.ops.aten.as_strided.default(x, [2, 2], [2, 1], 1)
        return (y,)"""
    x = normal(2, 3)
    assert_close(gw.interpret(gw.loads(text), x)[0], x.T.ravel()[1:5].reshape(2, 2))
    with pytest.raises(gw.GraphError, match="do not lie within"):
        gw.loads(text.replace("[2, 1], 1)", "[2, 1], 3)"))


def test_the_nodes_of_2020_take_their_inputs_from_the_heading():
    text = """graph(x : typing.Tuple[int, int], y):
        %gain : [uses=1] = self.head.gain
        %mul_1 : [#users=1] = call_function[target=<built-in function mul>](args = (%x, %gain), kwargs = {})
        %m : [#users=1] = call_function[target=<built-in method mm of type object at 0x7f>](args = (%mul_1, %y), kwargs = {})
        return m"""  # noqa: E501
    x, y, gain = normal(2, 3), normal(3, 4), normal(3)
    graph = gw.loads(text, {"head.gain": gain}, {"x": x.shape, "y": y.shape})
    assert_close(gw.interpret(graph, x, y)[0], x * gain @ y)


def test_a_node_may_print_its_type():
    text = NODES.replace("%x : ", '%x : Tensor "f32[2, 3][3, 1]cpu"').replace("%mm : ", '%mm : Tensor "f32[2, 4]"')
    x, weight = normal(2, 3), normal(3, 4)
    assert_close(gw.interpret(gw.loads(text, {"head.weight": weight}), x)[0], x @ weight * 2)
    with pytest.raises(gw.Error, match="the printed type is"):
        gw.loads(text, {"head.weight": normal(3, 5)})


def test_operations_may_be_nested():
    text = """def forward(self, s0 : torch.SymInt, x):
        # File: model.py:3 in forward, code: def forward(self, x): return f(x)
        y = torch.clamp(torch.tanh(x + self.shift) * -x[0], -math.inf, torch.finfo(x.dtype).max)
        return (y.view(torch.Size([s0 * 2, -1])), -y)"""
    x, shift = normal(3, 4), normal(4)
    graph = gw.loads(text, {"s0": 3, "shift": shift}, {"x": x.shape})
    y = np.tanh(x + shift) * -x[0]
    for ours, theirs in zip(gw.interpret(graph, x), (y.reshape(6, 2), -y), strict=True):
        assert_close(ours, theirs)


def test_a_custom_function_is_read_through_its_forward_body():
    text = """def forward(self, x: "f32[3]"):
        function_ctx = torch.autograd.function.FunctionCtx();  function_ctx = None
        y = torch.ops.higher_order.autograd_function_apply(self.body, None, x, args_tensor_mask = [True]);  x = None
        return (y,)
    class body(torch.nn.Module):
        def forward(self, ctx, x: "f32[3]"):
            sin = x.sin();  ctx = None
            return (sin, [x])"""
    assert_close(gw.interpret(gw.loads(text), x := normal(3))[0], np.sin(x))


def test_a_literal_tensor_takes_the_type_of_its_copy():
    text = """def forward(self):
        _tensor_constant0 = self._tensor_constant0
        lift_fresh_copy: i64[4] = torch.ops.aten.lift_fresh_copy.default(_tensor_constant0);  _tensor_constant0 = None
        return (lift_fresh_copy,)"""
    assert str(gw.loads(text).missing["_tensor_constant0"]) == "int64[4]"
