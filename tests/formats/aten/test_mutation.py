"""In-place writes: each alias sees them, no copy does, and the caller's arrays end up as PyTorch leaves them."""

import numpy as np
import pytest

import graphweld as gw
from tests.formats.aten.printing import (
    FORMS,
    INPUTS,
    Program,
    aten_nodes,
    check,
    printed,
    programs,
    python_code,
    scripted,
)


@pytest.mark.parametrize("form", FORMS)
@programs("""
    x.add_(y).mul_(2).relu_(); x + 1
    a = x + 1; b = a[1:]; c = a.t(); b.mul_(2); c[0].zero_(); a, b, c
    a = x * 2; b = a.view(-1); b[::5].fill_(7); a.sub_(1); a, b
    t[:, 1:, ::2].neg_(); t.permute(2, 0, 1)[1].add_(u); t.sum()
    square.diagonal().mul_(0); square.diagonal(1).add_(u); square * 1
    a, b = x.chunk(2, 1); a.add_(b); b.mul_(a); x * 1
    v[1:].copy_(v[:3].clone()); v * 1
    a = x.clone(); a[0] = v; a[:, 1] = 3.0; a[index, index] = u; a[mask] = -1.0; a
    a = x.clone(); a.add_(1); x * 1, a
    a = x.t().reshape(-1); a.zero_(); b = y.reshape(-1); b.zero_(); x * 1, y * 1
    a = x.t().contiguous(); a.zero_(); b = y.contiguous(); b.zero_(); x * 1, y * 1
    a = x.t() + 1; b = a.flatten(); c = a.t().flatten(); b.zero_(); c.add_(5); a, b
    x.float().add_(1); y.double().add_(1); x.detach().mul_(2); x * y
    half.add_(x); i.mul_(j); mask.logical_not_(); half * 1
    x.masked_fill_(mask, 0).index_add_(0, index, y).scatter_(1, places, 2.0).clamp_(max=1); x * 1
    x[0].unsqueeze(0).expand(1, 4).add_(1); x * 1
""")
def test_writes(text, form):
    check(text, form)


@pytest.mark.parametrize("form", [aten_nodes, python_code])
@programs("""
    a = x * 1; b = a[0]; a.unsqueeze_(0).transpose_(1, 2); b.zero_(); a
    a = torch.zeros_like(x); torch.add(x, y, out=a); F.relu(a[0], inplace=True); a
    torch._foreach_add_([x, y], [y * 2, positive], alpha=2); torch._foreach_mul_([x, y], 3.0); x + y
""")
def test_writes_to_shapes_out_arguments_and_lists(text, form):
    check(text, form)


@programs("""
    a = x * 1\\nif x.sum() > 0:\\n  a = a + y\\nelse:\\n  a = a * 2\\na
    if x.sum() < 0:\\n  x[0].add_(1)\\nelse:\\n  y.zero_()\\nx + y
    if x.sum() > 0:\\n  x[0].add_(1)\\nelse:\\n  y.zero_()\\nx + y
    a = v\\nfor n in range(x.size(0)):\\n  a = torch.tanh(a + x[n])\\na
    for n in range(1, 3):\\n  x[n] += x[n - 1]\\nx * 1
    rows = []\\nfor n in range(3):\\n  v = v * x[n]\\n  rows.append(v)\\ntorch.stack(rows), torch.cat(rows)
    n = 0\\nwhile bool(positive.sum() < 1000):\\n  positive = positive * 2\\n  n += 1\\npositive, n
    for n in range(9):\\n  if bool(s > 4):\\n    break\\n  s = s * 2\\ns
    a = v\\nfor n in range(3):\\n  for m in range(n):\\n    a = a + x[m] * n\\na
    a = x * 1\\nfor n in range(3):\\n  a.mul_(2)\\n  a = a + y\\na
    a = v\\nfor row in x.unbind(0):\\n  a = a * row\\na, int(index[0]) + 1, float(s) * 2
    a, n = (x, 1) if bool(s > 0) else (y, 2)\\na * n
    if bool(s > 0):\\n  return x, [v, u]\\ny * 2, [v + 1, u]
    items = [x, y]\\nitems.insert(0, positive)\\nitems.reverse()\\nitems[1] = items.pop() * 2\\nitems + items[:1]
    [x, y][int(index[2])] + {"a": v}["a"], [4, 5, 6][int(index[0])], 3 in x.shape, x.shape != y.shape
    math.floor(float(s) * 5), math.sqrt(int(index[0])), int(index[0]) // -3, -float(s), not bool(s)
    torch.tensor([[float(s), 1.0], [2.0, 3.0]]), torch.arange(int(index[0])), x[: int(index[0])]
    a = v\\nfor n in range(int(index[0])):\\n  a = a + x[n]\\n  y[n].zero_()\\na
""")
def test_branches_and_loops(text):
    check(text.replace("\\n", "\n"), scripted)


def loaded(text, form=scripted):
    program = Program(text)
    return printed(form, program).load(program.inputs.values())


def test_only_written_inputs_are_marked():
    assert loaded("x.add_(y)[0] * v", aten_nodes).written == ("x_1",)


def test_a_loop_stays_a_loop():
    short, long = (loaded(f"for n in range({count}):\n  x = x.tanh() + y\nx") for count in (5, 5000))
    assert len(short.body.nodes) == len(long.body.nodes)


def test_an_exception_that_depends_on_data_is_raised_by_the_call():
    graph = loaded("if bool(s < 0):\n  raise ValueError('negative')\ns.sqrt()")
    assert gw.interpret(graph, np.float32(4)) == (2,)
    with pytest.raises(gw.RunError, match="negative"):
        gw.interpret(graph, np.float32(-4))


def test_a_failed_call_leaves_its_inputs_alone():
    graph, x = loaded("x.add_(1)[index]"), INPUTS["x"].copy()
    with pytest.raises(gw.RunError, match="out of range"):
        gw.interpret(graph, x, np.array([0, 1, 3]))
    np.testing.assert_array_equal(x, INPUTS["x"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v.expand(3, 4).add_(x)", "expanded tensor"),
        ("i.add_(x)", "does not fit in place"),
        ("v.add_(x)", "does not fit in place"),
        ("a = x if bool(s > 0) else y\na.zero_()\nx + 1", "depends on the path taken"),
    ],
)
def test_writes_without_one_meaning_are_refused(text, message):
    with pytest.raises(gw.Error, match=message):
        loaded(text)


@pytest.mark.parametrize("form", FORMS)
@programs("""
    a = x.view(1, 2, 3, 2).contiguous(memory_format=torch.channels_last); a.zero_(); a, x * 1
    a = x.view(1, 2, 3, 2).permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last); a.zero_(); x * 1
    a = x.view(1, 2, 3, 2).to(torch.float32, memory_format=torch.channels_last); a.zero_(); a, x * 1
    a = x.view(1, 2, 3, 2).clone(memory_format=torch.channels_last); a.as_strided((5,), (2,)) * 1
    a = torch.nn.functional.avg_pool2d(x.view(1, 2, 3, 2).permute(0, 3, 1, 2), 1); a.as_strided((5,), (2,)) * 1
""")
def test_memory_formats(text, form):
    check(text, form)
