"""Operations that several dialects have and the graph does not, written in the graph's own."""

# ruff: noqa: F401
from graphweld.formats.common.arithmetic import arange, cumulate, floor_divide, floor_mod, root, sign
from graphweld.formats.common.broadcasting import expand, stretched
from graphweld.formats.common.indexing import (
    coordinates,
    flat_nonzero,
    gather_batched,
    gather_nd,
    nonzero,
    one_hot,
    reverse_sequence,
    sliding_windows,
    unique,
)
from graphweld.formats.common.loops import while_loop
from graphweld.formats.common.random import normal, uniform
from graphweld.formats.common.shapes import depth_to_space, pad_from_inside, space_to_depth, triangle
from graphweld.formats.common.sizes import fixed, scaled_size
from graphweld.formats.common.windows import adaptive_pool, conv_transpose, local_response_norm, pool, with_overhang
