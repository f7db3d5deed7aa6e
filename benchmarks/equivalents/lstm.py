"""LSTMs that take their weights as arguments, as the TorchScript dumps do."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.functional import linear


def activate(gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The input, forget, cell and output gates."""
    i, f, g, o = gates.chunk(4, dim=-1)
    return i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()


def advance(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = activate(gates)
    c = f * c + i * g
    return o * c.tanh(), c


class Unrolled(nn.Module):
    """The final state after a batch-first sequence."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()

    def forward(
        self, xs: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
    ) -> tuple[Tensor, ...]:
        for x in xs.unbind(1):
            h, c = advance(linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh), c)
        return h, c


class Cell(nn.Module):
    """One step, with all that its backward pass would need."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()

    def forward(
        self, x: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
    ) -> tuple[Tensor, ...]:
        i, f, g, o = activate(linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh))
        c = f * c + i * g
        squashed = c.tanh()
        return o * squashed, c, w_ih.t(), w_hh.t(), i, f, g, o, squashed
