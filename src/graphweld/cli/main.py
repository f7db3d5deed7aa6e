"""The entry point: the list of commands, and how a failure becomes a message and an exit status."""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import graphweld
from graphweld import terminal
from graphweld.cli.bench import bench
from graphweld.cli.build import build
from graphweld.cli.cache import cache
from graphweld.cli.convert import convert
from graphweld.cli.diff import diff
from graphweld.cli.precision import precision
from graphweld.cli.profile import profile
from graphweld.cli.reduce import reduce
from graphweld.cli.run import run
from graphweld.cli.show import show
from graphweld.errors import Error, Origin, RunError

COULD_NOT_RUN, INTERRUPTED, PIPE_CLOSED = 2, 130, 141

_MOST_RECURSION = 2**31 - 1  # a C int

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"graphweld {graphweld.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compiles a neural network's graph into one native function.

    Exit status: 0 done, 1 results differ, 2 could not read or run.
    """


def _register(command: Callable[..., int]) -> None:
    """Adds a command. Each field of a parameter that is a dataclass becomes an option, so commands can share them."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group, eval_str=True).parameters for name, group in groups.items()}

    def invoke(**options: Any) -> None:
        grouped = {name: group(**{key: options[key] for key in fields[name]}) for name, group in groups.items()}
        arguments = {name: grouped[name] if name in groups else options[name] for name in parameters}
        raise typer.Exit(_guarded(lambda: command(**arguments), as_json=options["json"]))

    flat = [p for name in parameters for p in (fields[name].values() if name in groups else [parameters[name]])]
    invoke.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    invoke.__annotations__ = {p.name: p.annotation for p in flat}
    app.command(command.__name__, help=command.__doc__)(invoke)


def _guarded(action: Callable[[], int], *, as_json: bool) -> int:
    from graphweld.formats import limits  # here, since --help needs no NumPy

    try:
        sys.setrecursionlimit(min(max(limits.RECURSION.value, sys.getrecursionlimit()), _MOST_RECURSION))
        status = action()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return PIPE_CLOSED
    except Exception as error:
        if os.environ.get("GRAPHWELD_TRACEBACK"):
            raise
        _report(_as_error(error), as_json=as_json)
        return COULD_NOT_RUN


def _as_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return RunError("out of memory", remedy="Use smaller shapes.")
    remedy = "This is a fault in graphweld. Set GRAPHWELD_TRACEBACK=1 to see where it is."
    return Error(f"internal error: {type(error).__name__}: {error}", remedy=remedy)


def _report(error: Error, *, as_json: bool) -> None:
    terminal.tell("error", str(error))
    if as_json:
        fields = {"type": type(error).__name__, "problem": error.problem, "remedy": error.remedy}
        print(terminal.to_json({"error": fields | (error.where or Origin())._asdict()}))


for _command in (run, bench, show, convert, build, diff, precision, profile, reduce, cache):
    _register(_command)


def main() -> None:
    app(prog_name="graphweld")
