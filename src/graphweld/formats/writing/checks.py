"""Run-time checks for dialects that have no such operation, but fail on an index that is out of range."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.known import known
from graphweld.ir import Builder, Node, Region, Value
from graphweld.ir.copying import copy_node, inline
from graphweld.ir.types import F32, I32


def with_checks_as_lookups(region: Region) -> Region:
    """A failed check looks past the end of a table. The results wait for the lookups, so no runtime drops them."""
    if not any(node.op is ops.check for node in region.walk()):
        return region
    found: list[Value] = []

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is not ops.check:
            return copy_node(node, inputs, **{key: with_checks_as_lookups(r) for key, r in node.regions.items()})
        if (flags := known(inputs[0])) is not None and flags.all():
            return ()
        failures = ops.reduce(ops.select(inputs[0], ops.scalar(0, F32), 1), "sum")
        found.append(ops.gather(ops.constant([1], I32), [ops.cast(failures > 0, I32)]))
        return ()

    with Builder() as builder:
        results = inline(region, [builder.parameter(param.type) for param in region.params], visit)
        if found:
            passed = functools.reduce(ops.minimum, found) > 0
            results = [ops.select(passed, x, ops.scalar(0, x.dtype)) for x in results]
        return builder.finish(results)


def is_check(gather: Node) -> bool:
    """Whether a gather has only one element to look up, and so can only be there to fail."""
    return gather.inputs[0].shape == (1,) and not gather.output.rank
