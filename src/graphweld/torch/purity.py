"""Refuses to export a module that is not pure: one whose later calls would differ from the call that is traced."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.export import ExportedProgram
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_leaves

from graphweld.errors import UnsupportedError
from graphweld.formats.aten import live
from graphweld.torch.guards import Change, Guards
from graphweld.torch.places import ABSENT
from graphweld.torch.reachability import PLAIN

VOLATILE = "reads the clock or an unseeded random generator"
_REMEDY = 'Keep state in buffers and draw with torch.rand, or use torch.compile(backend="graphweld").'


def pure_trace(
    module: torch.nn.Module, trace: Callable[[], ExportedProgram], watching: AbstractContextManager[None]
) -> ExportedProgram:
    """The trace of the next call. If that assigns a Python value, the call after it must be the same.

    `watching` takes back the assignments that it can carry, before they are looked for here.
    """
    changes: list[Change] = []
    deeds: list[str | None] = []

    def look(*_: object) -> None:  # before `torch.export` puts the attributes back
        changes[:] = filter(_is_plain, trial.changes())
        deeds.append(trial.unrepeatable())

    guards = guards_of(module)
    with watching, module.register_forward_hook(look):
        with guards.trial() as trial:
            exported = trace()
        if ((assigned := list(changes)) or guards.is_volatile) and not any(deeds):
            with guards.trial():
                for change in assigned:
                    change.holder.assign(change.key, change.new)
                with guards.trial() as trial:
                    is_same = are_alike(trace(), exported)
            if changes or not is_same:
                deeds.append(f"changes {(changes or assigned)[0].name}" if changes or assigned else VOLATILE)
    for deed in filter(None, deeds):
        raise UnsupportedError(f"a graph cannot reproduce a forward pass that {deed}", remedy=_REMEDY)
    return exported


def guards_of(module: torch.nn.Module) -> Guards:
    hooks = (*modules._global_forward_pre_hooks.values(), *modules._global_forward_hooks.values())
    return Guards({"module": module, "global hooks": hooks})


def are_alike(a: ExportedProgram, b: ExportedProgram) -> bool:
    constants = [[live.array_of(x).tobytes() for x in each.constants.values()] for each in (a, b)]
    return a.graph_module.code == b.graph_module.code and constants[0] == constants[1]


def _is_plain(change: Change) -> bool:
    is_plain = all(leaf is ABSENT or isinstance(leaf, PLAIN) for leaf in tree_leaves(change.new))
    return is_plain and repr(change.new) != repr(change.old)
