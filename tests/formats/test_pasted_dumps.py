"""One computation in four dialects, after everything that happens to a dump on its way to us."""

import re

import numpy as np
import pytest

import graphweld as gw
from tests.graphs import assert_close, normal

DUMPS = {
    "torchscript": """\
graph(%x : Float(2, 3, strides=[3, 1], device=cpu),
      %y : Float(2, 3)):
  %a : Float(2, 3) = aten::mul(%x, %y) # model.py:3:0
  %b : Float(2, 3) = aten::tanh(%a)
  return (%b)""",
    "fx code": """\
class GraphModule(torch.nn.Module):
    def forward(self, x: "f32[2, 3][3, 1]cpu", y: "f32[2, 3]"):
        # File: model.py:3 in forward, code: return (x * y).tanh()
        a: "f32[2, 3]" = torch.ops.aten.mul.Tensor(x, y);  x = y = None

        b: "f32[2, 3]" = torch.ops.aten.tanh.default(a);  a = None
        return (b,)""",
    "fx nodes": """\
graph():
    %x : [num_users=1] = placeholder[target=x]
    %y : [num_users=1] = placeholder[target=y]
    %a : [num_users=1] = call_function[target=operator.mul](args = (%x, %y), kwargs = {})
    %b : [num_users=1] = call_method[target=tanh](args = (%a,), kwargs = {})
    return b""",
    "fx table": """\
opcode         name    target                   args    kwargs
-------------  ------  -----------------------  ------  --------
placeholder    x       x                        ()      {}
placeholder    y       y                        ()      {}
call_function  a       <built-in function mul>  (x, y)  {}
call_method    b       tanh                     (a,)    {}
output         output  output                   (b,)    {}""",
    "mil": """\
program(1.0)
[buildInfo = dict<tensor<string, []>, tensor<string, []>>({{"coremlc-version", "1.0"}})]
{
    func main<ios16>(tensor<fp32, [2, 3]> x, tensor<fp32, [2, 3]> y) {
            tensor<fp32, [2, 3]> a = mul(x = x, y = y)[name = tensor<string, []>("a")];
            tensor<fp32, [2, 3]> b = tanh(x = a)[name = tensor<string, []>("b")];
        } -> (b);
}""",
    "relay": """\
#[version = "0.0.5"]
def @main(%x: Tensor[(2, 3), float32], %y: Tensor[(2, 3), float32]) -> Tensor[(2, 3), float32] {
  %0 = multiply(%x, %y) /* ty=Tensor[(2, 3), float32] */;
  tanh(%0) /* ty=Tensor[(2, 3), float32] */
}""",
}
SHAPES = {"x": (2, 3), "y": (2, 3)}


def each_line(form):
    return lambda text: "\n".join(form.format(n=n, line=line) for n, line in enumerate(text.split("\n"), 8))


MARGINS = [
    "> {line}",
    "| {line} |",
    "| {line}",
    "| {n} | {line} |",
    "{n:4}  {line}",
    "{n}: > {line}",
    "\x1b[2m{line}\x1b[0m",
    "V0521 09:32:{n:02}.155000 2240152 torch/_inductor/compile_fx.py:202] [!0/3/0_1] [__post_grad_graphs] {line}",
    "[rank3]:I0521 09:32:{n:02}.155000 140 site-packages/torch/x.py:9] [0/0] [__aot_graphs] {line}",
    "[2023-02-06 16:46:{n:02},300] [0/0] torch._dynamo.output_graph.__graph_code: [DEBUG] {line}",
    "[DUMP tensorexpr_fuser.cpp:493] {line}",
    "[12:00:{n:02}] /tvm/src/relay/ir/transform.cc:123: {line}",
    "INFO:root:{line}",
    "DEBUG:torch_tensorrt.dynamo:{line}",
    "2024-03-01 10:22:{n:02},123 - exporter - INFO - {line}",
    "(EngineCore_0 pid=4242) INFO 05-01 12:00:{n:02} [backends.py:12] {line}",
    "trainer-1  | {line}",
    "Mar 01 10:22:{n:02} host python[812]: {line}",
    "step {n}> {line}",
    "[{n:5}.123456] {line}",
    "2026-03-04T10:11:{n:02}.131Z [rank0] {line}",
    "2026-03-04T10:11:{n:02}.131Z [rank0] | {line} |",
    "[rank 0/8] {n}ms | {line} |",
    "10:11:{n:02} - INFO - | {n} | {line} |",
]
DAMAGE = {
    **{form: each_line(form) for form in MARGINS},
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: re.sub("  +", "\t", text),
    "all tabs": lambda text: text.replace(" ", "\t"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "notepad": lambda text: text.replace(" ", "\u00a0").encode("cp1252"),
    "flush left": lambda text: re.sub(r"(?m)^ +", "", text),
    "one coloured word": lambda text: text.replace("mul", "\x1b[1;33mmul\x1b[0m"),
}
AROUND = {
    "fences": ("```python\n", "\n```\n"),
    "prose": ("Hello (again),\nit's slow: I get 50% of\nthe speed with this graph:\n\n", "\n\nAny ideas? Thanks :)\n"),
    "quotes": ('"', '"'),
    "triple quotes": ('text = """', '"""\n'),
    "backticks": ("`", "`"),
    "prompt": (">>> print(graph)\n", "\n>>> exit()\n"),
    "a log's first line": ("[12:00:01] INFO: the graph is ", "\n[12:00:02] INFO: done\n"),
}
CASES = [
    *(pytest.param(damage, 0, id=name) for name, damage in DAMAGE.items()),
    *(pytest.param(f"{a}{{}}{b}".format, a.count("\n"), id=name) for name, (a, b) in AROUND.items()),
]


@pytest.mark.parametrize("dump", DUMPS.values(), ids=list(DUMPS))
@pytest.mark.parametrize(("damage", "lines_above"), CASES)
def test_the_result_and_the_line_numbers_stay(dump, damage, lines_above):
    x, y = normal(2, 3), normal(2, 3, seed=1)
    assert_close(gw.interpret(gw.loads(damage(dump), shapes=SHAPES), x, y)[0], np.tanh(x * y))

    at = dump.rindex("tanh")
    with pytest.raises(gw.Error, match="tanq") as caught:
        gw.loads(damage(f"{dump[:at]}tanq{dump[at + 4 :]}"), shapes=SHAPES)
    assert caught.value.where.line == lines_above + dump.count("\n", 0, at) + 1


@pytest.mark.parametrize("dump", DUMPS.values(), ids=list(DUMPS))
def test_of_several_graphs_the_first_is_read(dump):
    x, y = normal(2, 3), normal(2, 3, seed=1)
    graph = gw.loads(f"Before:\n{dump}\n\nAfter:\n{dump.replace('tanh', 'exp')}\n", shapes=SHAPES)
    assert_close(gw.interpret(graph, x, y)[0], np.tanh(x * y))
    assert any("function=" in note for note in graph.notes)
