"""Falls back on PyTorch's decompositions, and imports PyTorch only then."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from graphweld.errors import Error
from graphweld.formats.aten.table import call, row_name, supports


def call_or_decompose(name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Like the table's `call`, but what it refuses is left to PyTorch's decompositions, if PyTorch is installed."""
    try:
        return call(row_name("aten", name, overload), args, kwargs)
    except Error as refusal:
        if importlib.util.find_spec("torch") is None:
            refusal.remedy = f"{refusal.remedy or ''} With PyTorch installed, more operations are read.".strip()
            raise
        from graphweld.formats.aten.decompositions import decompose

        try:
            return decompose(name, overload, args, kwargs)
        except Error as error:
            raise (refusal if supports(name) else error) from None
