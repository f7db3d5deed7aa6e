"""The vector loop IR, and a builder that lets a kernel read like its pseudo-code.

from graphweld.backends.cpu import loops as k

@k.function("scale", [F32], k.INDEX)
def scale(x, count):
    for i in k.loop(count // 8):
        x[8 * i + k.lane(8)] *= 2
"""

# ruff: noqa: F401
from graphweld.backends.cpu.loops.calls import INDEX, NULL, address_of, call, finish, function, pause
from graphweld.backends.cpu.loops.lanes import (
    any_lane,
    extract,
    interleave,
    reduce_lanes,
    sum_each,
    transpose,
    vector_steps,
)
from graphweld.backends.cpu.loops.memory import Pointer, atomic, load, prefetch, stack, store, table
from graphweld.backends.cpu.loops.program import ADDRESS, External, Function
from graphweld.backends.cpu.loops.structure import MARK, draft, lane, leave_if, loop, otherwise, repeat, when
from graphweld.backends.cpu.loops.values import (
    Reg,
    Var,
    as_index,
    as_reg,
    bitcast,
    both,
    ceil,
    convert,
    copysign,
    define,
    equal,
    first_lanes,
    floor,
    fma,
    holds,
    index,
    intrinsic,
    literal,
    maximum,
    minimum,
    not_equal,
    round,
    select,
    shuffle,
    splat,
    sqrt,
    trunc,
    vector,
)
