"""Pad fusion: zeros padded around a convolution's input become the convolution's own padding.

>>> show(lambda x: ops.conv(ops.pad(x, [(0, 0), (0, 0), (1, 2)]), weight(4, 2, 3)), (1, 2, 5))
before: conv(pad(x, 0), [4x2x3])
after:  conv(x, [4x2x3])

A max pool gets no such rule: its own padding never wins, and a zero may.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.constants import splat_value
from graphweld.ir import Node, Value
from graphweld.ir.copying import copy_node
from graphweld.passes.rewriter import Rules

RULES = Rules()


@RULES.on(ops.conv)
def absorb_zero_padding(node: Node) -> Sequence[Value] | None:
    pad = node.inputs[0].made_by(ops.pad)
    if pad is None or splat_value(pad.inputs[1]) != 0 or pad.attrs["pads"][:2] != ((0, 0), (0, 0)):
        return None
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(pad.attrs["pads"][2:], node.attrs["pads"]))
    return copy_node(node, [pad.inputs[0], node.inputs[1]], pads=pads)
