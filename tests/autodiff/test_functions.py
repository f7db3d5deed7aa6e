"""Functions that readers write out as formulas. At 0 and far out, a formula's slope can differ from the function's."""

import pytest
import torch
from torch.nn import functional as F

import graphweld as gw
from graphweld.torch import export
from tests.torch.compiling import Function

SMOOTH = [F.softplus, F.logsigmoid, F.elu, F.selu, F.celu, F.silu, F.mish, F.gelu, F.softsign, torch.asinh, torch.sign]


@pytest.mark.parametrize("function", SMOOTH, ids=lambda function: function.__name__)
def test_slopes_are_those_of_pytorch(function):
    x = torch.tensor([-200, -1, 0, 1, 200.0], requires_grad=True)
    (expected,) = torch.autograd.grad(function(x).sum(), x)
    _, slopes = gw.interpret(gw.grad(export(Function(function), x)), x)
    torch.testing.assert_close(torch.from_numpy(slopes), expected)
