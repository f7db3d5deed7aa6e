"""graphweld's errors under ONNX Runtime's names, by which programs catch them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from graphweld.errors import Error, GraphError, InputError, ReadError, RunError, UnsupportedError


class Fail(RunError):
    pass


class InvalidArgument(InputError, ValueError):
    pass


class NoSuchFile(InputError):
    pass


class InvalidProtobuf(ReadError):
    pass


class InvalidGraph(GraphError):
    pass


class NotImplemented(UnsupportedError):
    pass


RuntimeException = EPFail = Fail

_NAMED = (InputError, InvalidArgument), (ReadError, InvalidProtobuf), (GraphError, InvalidGraph)


def renamed(error: Error) -> Error:
    if type(error).__module__ == __name__:
        return error
    kinds = (*_NAMED, (UnsupportedError, NotImplemented), (Error, Fail))
    kind = next(theirs for ours, theirs in kinds if isinstance(error, ours))
    return kind(error.problem, where=error.where, remedy=error.remedy)


@contextlib.contextmanager
def renaming() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise renamed(error) from None
