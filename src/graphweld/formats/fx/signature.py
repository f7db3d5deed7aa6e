"""The signature that an `ExportedProgram` prints below its graph, in the three ways that PyTorch has printed it."""

from __future__ import annotations

import re

_SIGNATURE = re.compile(r"Graph signature:(.*?)(?:Range constraints|\Z)", re.DOTALL)
_LINE = re.compile(r"(?P<name>\w+): (?P<kind>[A-Z_]+) target='(?P<target>[^']*)'")
_SPEC = re.compile(r"Kind\.(?P<kind>\w+): \d+>,\s*arg=\w+\(name='(?P<name>\w+)'\),\s*target='(?P<target>[^']*)'")
_TABLE = re.compile(r"(inputs_to_buffers|buffers_to_mutate)=\{([^}]*)\}")
_PAIR = re.compile(r"'(\w+)': '([^']*)'")


def mutations(text: str) -> list[tuple[str, str]]:
    """A functional graph returns what it would have written. This pairs each such result with its placeholder.

    `text` is what follows the graph.
    """
    signature = _SIGNATURE.search(text)
    if not signature or "ExportedProgram:" in text[: signature.start()]:  # that one is another graph's
        return []
    specs = [found.group("name", "kind", "target") for form in (_LINE, _SPEC) for found in form.finditer(signature[1])]
    for table, pairs in _TABLE.findall(signature[1]):
        kind = "BUFFER_MUTATION" if table == "buffers_to_mutate" else "BUFFER"
        specs += [(name, kind, target) for name, target in _PAIR.findall(pairs)]
    placeholders = {target: name for name, kind, target in specs if kind in ("BUFFER", "PARAMETER")}
    return [
        (name, target if kind == "USER_INPUT_MUTATION" else placeholders.get(target, target))
        for name, kind, target in specs
        if kind.endswith("_MUTATION")
    ]
