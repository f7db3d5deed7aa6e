"""What all writers share.

A writer is `formats/<dialect>/writer.py`, with `write(graph, path) -> Written`; `path` is None for `dumps`. It lists
its dialect's operations in a `Spelling`, calls `legalise` to be rid of all others, and spells what is left with
`Spelling.spell`, taking its identifiers from `Names`.
"""

from graphweld.formats.writing.files import Written, weights_beside
from graphweld.formats.writing.grouping import group
from graphweld.formats.writing.legalising import legalise, writes_as_outputs
from graphweld.formats.writing.naming import Names, weight_name
from graphweld.formats.writing.spelling import Spelling, of_dtypes, unbroadcast, unwrapped

__all__ = [
    "Names",
    "Spelling",
    "Written",
    "group",
    "legalise",
    "of_dtypes",
    "unbroadcast",
    "unwrapped",
    "weight_name",
    "weights_beside",
    "writes_as_outputs",
]
