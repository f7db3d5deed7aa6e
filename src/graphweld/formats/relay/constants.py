"""Constants, which are in the metadata, given by the user, or missing."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from graphweld import ops
from graphweld.errors import Error, GraphError, InputError, ReadError
from graphweld.formats.printed_types import Printed
from graphweld.formats.reading import Assembly
from graphweld.formats.relay.metadata import Metadata
from graphweld.formats.relay.syntax import Meta, Type
from graphweld.formats.tables import NotKnownError
from graphweld.ir import Value


class Constants:
    def __init__(self, assembly: Assembly, metadata: Metadata, types: Mapping[str, Printed | None]) -> None:
        self._assembly, self._metadata, self._types = assembly, metadata, dict(types)
        self._values: dict[str, Value] = {}
        self._has_guessed = False
        self._array = functools.cache(lambda id: metadata.constant(Meta("Constant", id, 0)))
        self.are_weights = True  # unless the function says that its weights are parameters

    def value(self, reference: Meta, printed: Type) -> Value:
        name = f"const_{reference.id}"
        if self._metadata and not self.are_weights:
            return ops.constant(self._array(reference.id))
        if name in self._values:
            return self._values[name]
        if self._metadata and name not in self._assembly.request.weights:
            value = self._assembly.named[name] = ops.constant(self._array(reference.id), name=name)
        elif isinstance(printed := printed or self._types.get(reference.id), Printed) and None not in printed.shape:
            value = self._assembly.absent_constant(name, printed.with_symbols(name), printed.dtype)
            self._types[reference.id] = printed
        else:
            self._has_guessed |= self._assembly.type_of(name) is None
            value = self._assembly.absent_constant(name)
        return self._values.setdefault(name, value)

    def explain(self, error: Error, records: Sequence[str]) -> None:
        """Adds to the remedy all that the dump lacks, if that may be why reading failed."""
        request = self._assembly.request
        untyped = (f"const_{id}" for id, type in self._types.items() if type is None and not self._metadata)
        shapeless = [name for name in untyped if name not in request.weights and name not in request.shapes]
        remedies = [error.remedy] if error.remedy else []
        if isinstance(error, NotKnownError) and (sources := self._missing_behind(error.value)):
            remedies = [f"It comes from {', '.join(sources)}, which the dump omits. Give the values with --weights."]
        elif not isinstance(error, InputError) and not (
            self._has_guessed and isinstance(error, GraphError | ReadError)
        ):
            return
        if shapeless:
            remedies.append(
                f"The source gives no shape for {', '.join(shapeless)}, so each is taken as a float32 scalar. "
                "Give the constants' values with --weights, or their shapes with --shape."
            )
        if records and not isinstance(error, InputError):
            remedies.append(f"The dump also omits the attributes {', '.join(records)}.")
        error.remedy = " ".join(remedies)

    def _missing_behind(self, value: Value) -> list[str]:
        """The missing constants that `value` comes from, if nothing else keeps it from being known."""
        pending, seen, names = [value], {value}, []
        for found in pending:
            if found.node is None:
                return []
            if found.made_by(ops.missing) and found.node.attrs["name"] not in self._assembly.request.weights:
                names.append(found.node.attrs["name"])
            pending += [operand for operand in found.node.inputs if operand not in seen]
            seen.update(found.node.inputs)
        return names
