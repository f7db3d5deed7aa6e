"""What all writers share.

A writer is `formats/<dialect>/writer.py`, with `write(graph, path) -> Written`; `path` is None for `dumps`. It lists
its dialect's operations in a `Dialect`, calls `legalize` to be rid of all others, and emits what is left with
`Dialect.emit`, taking its identifiers from `Names`.
"""

from graphweld.formats.writing.dialect import Dialect, of_dtypes, unbroadcast, unwrapped
from graphweld.formats.writing.files import Written, weights_beside
from graphweld.formats.writing.legalization import legalize, writes_as_outputs
from graphweld.formats.writing.naming import Names, weight_name
from graphweld.formats.writing.outlining import group

__all__ = [
    "Dialect",
    "Names",
    "Written",
    "group",
    "legalize",
    "of_dtypes",
    "unbroadcast",
    "unwrapped",
    "weight_name",
    "weights_beside",
    "writes_as_outputs",
]
