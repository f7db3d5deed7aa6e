"""Writes docs/operations.md from the readers' tables. Run it after adding an operation."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path

from graphweld.atomic import replacing
from graphweld.formats.aten.table import supported
from graphweld.formats.mil.operations import OPERATIONS as MIL
from graphweld.formats.onnx.definitions import standard_functions
from graphweld.formats.onnx.operations import OPERATIONS as ONNX
from graphweld.formats.relay.operations import OPERATIONS as RELAY

PAGE = Path(__file__).parent.parent / "docs" / "operations.md"

_TEMPLATE = """\
# Operations

The operations that each [format](formats.md) may use. A listed operation can still refuse an attribute, by name.
`python tools/list_operations.py` writes this page from the readers' tables.

## ONNX

{onnx}

These are read through the standard's own definitions, as the installed `onnx` package gives them:

{onnx_functions}

## TorchScript and FX

ATen's names, without namespace or overload. The in-place, `out=` and `_foreach_` forms of each are read too.

{aten}

## MIL

{mil}

## Relay

{relay}
"""


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 120)


def text() -> str:
    return _TEMPLATE.format(
        onnx=_listed(ONNX),
        onnx_functions=_listed(standard_functions()),
        aten=_listed(supported()),
        mil=_listed(MIL),
        relay=_listed(RELAY),
    )


if __name__ == "__main__":
    with replacing(PAGE) as file:
        file.write(text().encode())
