"""`load`, which parses a model only if the cache has not seen it.

The cache keeps a record for each path and set of options: the files that were read, with their versions, and an entry
that was compiled from them. While the files are the same, `load` returns a graph whose nodes are read on first use,
and `compile` finds its entry without using them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphweld.compiler import cache, entries, snapshots
from graphweld.contents import Version, noting_versions, version_of
from graphweld.errors import Error, InputError
from graphweld.formats import folders, hub
from graphweld.formats.gwm import container
from graphweld.ir import Expr, Graph, Region, Shape, TensorType
from graphweld.ir.graph import STAND_INS, Outline, SourceChanged, is_setting
from graphweld.ir.serialization import deserialize, serialize

_SUFFIX = ".gws"
_FIELDS = "input_names", "output_names", "written", "notes", "labelled"


class Source(NamedTuple):
    """What a graph was read from."""

    record: str  # the name of its record
    versions: Mapping[str, Version]

    @property
    def key(self) -> str:
        return cache.name_for([self.record, sorted((path, x.digest) for path, x in self.versions.items())], "")


_sources: weakref.WeakKeyDictionary[Graph, Source] = weakref.WeakKeyDictionary()


def source_of(graph: Graph) -> Source | None:
    """For a graph just as `load` gave it, whose arrays cannot change."""
    return _sources.get(graph)


def load(
    path: str | os.PathLike[str],
    weights: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    shapes: Mapping[str, Any] | None = None,
    dialect: str | None = None,
    function: str | None = None,
    attributes: Mapping[Any, Mapping[str, Any]] | None = None,
    outputs: Sequence[str] | None = None,
    trust: bool = False,
    mapped: bool = False,
    sizes: Mapping[str, int] | None = None,
) -> Graph:
    """Reads a model from a file, a folder, or Hugging Face as hf://owner/name/path.

    `weights` is a mapping, or a .safetensors or .npz file; it may also fix inputs. `shapes` maps a name to a shape or
    to (shape, dtype), where a dimension that is a name stays variable. `dialect` overrides the format found by
    content, and `function` picks one of several. `attributes` overrides what was assumed for omitted attribute
    records, by id. `outputs` names the values to return, which may be intermediate ones. If the files are
    `mapped` and not copied, they must not change while the graph lives. `sizes` fixes named dimensions.
    """
    if not isinstance(path, str | os.PathLike) or "\n" in str(path):
        raise InputError("load takes the path of a file or folder", remedy="Use gw.loads for a model's text.")
    file = hub.fetch(path) if isinstance(path, str) and path.startswith(hub.SCHEME) else Path(path)
    file = folders.model_in(file) if os.path.isdir(file) else file
    options = weights, shapes, dialect, function, attributes, outputs, trust, sizes
    record = _record_name(file, options)
    if not (graph := record and _recall(record, file, options)):
        graph, source = _read(file, options, record, mapped=mapped)
        if source:
            _sources[graph] = source
    if source := source_of(graph):
        graph.remember_source(functools.partial(_reread, file.absolute(), _frozen(options), source))
    return graph


def _reread(file: Path, options: Any, source: Source, labelled: Mapping[str, Shape]) -> Graph:
    weights, shapes, *others, sizes = options
    if not _has_changed(source):
        graph = load(file, weights, {**(shapes or {}), **labelled}, *others, sizes=sizes)  # type: ignore[misc]
        if not _has_changed(source):
            return graph
    raise SourceChanged


def _has_changed(source: Source) -> bool:
    versions = ((version_of(Path(path), old), old) for path, old in source.versions.items())
    return any(now is None or now.digest != old.digest for now, old in versions)


def remember(graph: Graph, source: Source, entry: Path) -> None:
    """Notes that the cache has an entry for this graph."""
    if not graph.is_deferred and not graph.state and STAND_INS not in graph.notes:
        types = [list(side.items()) for side in (graph.parameters, graph.outputs, graph.weight_types)]
        header = {"entry": entry.name, "versions": source.versions, "types": serialize(types)}
        cache.write(entry.with_name(source.record), header | {name: getattr(graph, name) for name in _FIELDS}, {})


def _read(file: Path, options: Any, record: str | None, *, mapped: bool = False) -> tuple[Graph, Source | None]:
    from graphweld.formats.loading import read_file

    with noting_versions() as versions:
        graph = read_file(file, *options, mapped=mapped)
    known = {path: version for path, version in versions.items() if version}
    return graph, Source(record, known) if record and graph.is_from_files and len(known) == len(versions) else None


def _record_name(file: Path, options: Any) -> str | None:
    """None if the options hold weights, or anything else that cannot be compared."""
    limits = sorted(item for item in os.environ.items() if item[0].startswith("GRAPHWELD_MAX_"))
    with contextlib.suppress(TypeError, Error, OSError):
        if not isinstance(weights := options[0], Mapping) or all(map(is_setting, weights.values())):
            where = [os.path.join(os.getcwd(), path) for path in (file, weights) if isinstance(path, str | os.PathLike)]
            return cache.name_for([where, _plain([file, options]), limits], _SUFFIX)
    return None


def _plain(option: Any) -> Any:
    if isinstance(option, Mapping | list | tuple):
        return type(option).__name__, [*map(_plain, option.items() if isinstance(option, Mapping) else option)]
    if isinstance(option, np.ndarray | np.generic):
        return option.dtype.str, _plain(option.tolist())
    if isinstance(option, Expr | TensorType):
        return serialize(option)
    if option is None or isinstance(option, int | float | str | np.dtype | type | Path):
        return repr(option)
    raise TypeError


def _recall(record: str, file: Path, options: Any) -> Graph | None:
    if (root := cache.folder()) is None:
        return None
    cache.await_writers()
    with contextlib.suppress(OSError, container.Damaged):
        header = cache.read(root / record).header
        known, versions = {path: Version(*fields) for path, fields in header["versions"].items()}, {}
        for path, version in known.items():
            if not (now := version_of(Path(path), version)) or now.digest != version.digest:
                return None
            versions[path] = now
        # The entry stays open, and stands in for the files if they change before the nodes are read.
        entry = root / header["entry"]
        names = (*snapshots.SECTIONS, "weights")
        stored = functools.partial(entries.checked_sections, cache.read(entry), entry, names)
        if versions != known:  # they have new stamps
            cache.write(root / record, header | {"versions": versions}, {})
        source = Source(record, versions)
        read = functools.partial(_body, file, _frozen(options), source, stored)
        parameters, outputs, weights = map(dict, deserialize(header["types"]))
        outline = Outline(parameters, outputs, weights, read)
        graph = Graph.deferred(outline, **{name: tuple(header[name]) for name in _FIELDS})
        _sources[graph] = source
        return graph
    return None


def _frozen(options: Any) -> Any:
    """The caller may change its own."""
    import copy

    return copy.deepcopy([dict(option) if isinstance(option, Mapping) else option for option in options])


def _body(file: Path, options: Any, source: Source, stored: Callable[[], Any]) -> Region:
    from graphweld.formats.gwm.reader import stored_graph

    with contextlib.suppress(Error, OSError):
        # In another working folder the name means another file, and reading a trusted one runs its code.
        if str(file.absolute()) in source.versions and os.path.isfile(file):
            graph, now = _read(file, options, source.record)
            if now and now.key == source.key:
                return graph.body
    return stored_graph(stored(), is_from_files=True).body
