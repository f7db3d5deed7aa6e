"""Summarising and saving a run's results."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphweld import terminal
from graphweld.atomic import replacing
from graphweld.cli.job import describe
from graphweld.ir import Array
from graphweld.ir.types import FLOATS

_FIRST = 4


def summarise(name: str, array: Array) -> dict[str, Any]:
    """The extremes and the mean are those of the finite elements."""
    values = array.astype(np.float64).ravel() if array.dtype in FLOATS else array.ravel()
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        figures = {key: getattr(finite, key)().item() if finite.size else None for key in ("min", "max", "mean")}
    rest = {"not_finite": values.size - finite.size, "first": values[:_FIRST].tolist()}
    return describe(name, array.shape, array.dtype) | figures | rest


def summary_table(outputs: Sequence[Mapping[str, Any]], written: Sequence[Mapping[str, Any]]) -> str:
    rows = [["output", "type", "min", "max", "mean", "values"]]
    for summary, suffix in [*((s, "") for s in outputs), *((s, " (written)") for s in written)]:
        values = " ".join(map(_number, summary["first"])) + (" ..." if np.prod(summary["shape"]) > _FIRST else "")
        values += f" ({summary['not_finite']} not finite)" if summary["not_finite"] else ""
        figures = [_number(summary[key]) for key in ("min", "max", "mean")]
        rows.append([summary["name"] + suffix, f"{summary['dtype']}{summary['shape']}", *figures, values])
    return terminal.table(rows)


def _number(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes `.safetensors` or `.npy` if the name says so, and otherwise `.npz`."""
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            (array,) = arrays.values()
            np.lib.format.write_array(file, array, allow_pickle=False)
            return
        if path.suffix.lower() == ".safetensors":
            from safetensors.numpy import save as serialize

            file.write(serialize(dict(arrays)))
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output named "file" for its own option
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
