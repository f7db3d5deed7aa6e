"""`SessionOptions` and `RunOptions`. What cannot matter is accepted, and what would change the answer is refused."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np

from graphweld.ir import Array
from graphweld.ort import errors

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

# The entries of the configuration that are refused, with the value that does harm.
_REFUSED_ENTRIES = {
    "optimization.enable_gelu_approximation": "1",
    "session.set_denormal_as_zero": "1",
    "session.load_model_format": "ORT",
    "ep.context_enable": "1",
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key}")
        return self._entries[key]


@dataclass(slots=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0  # every core
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    execution_order: Any = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _weights: dict[str, Array] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = size

    def add_initializer(self, name: str, value: Any) -> None:
        self._weights[name] = np.asarray(value.numpy())

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented("a library of custom operators cannot be used", remedy="Export without them.")

    def has_providers(self) -> bool:
        return False


@dataclass(slots=True)
class RunOptions(_Options):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        raise errors.NotImplemented("LoRA adapters cannot be used", remedy="Pass the adapter's weights as inputs.")


def entry(options: Any, key: str) -> str | None:
    """From our options or ONNX Runtime's."""
    with contextlib.suppress(RuntimeError):
        return options.get_session_config_entry(key)
    return None


def refuse_what_matters(options: Any) -> None:
    if options.optimized_model_filepath:
        remedy = "Leave it out, since the disk cache does the same job, or use `graphweld convert`."
        raise errors.NotImplemented("optimized_model_filepath is not supported", remedy=remedy)
    for key, value in _REFUSED_ENTRIES.items():
        if entry(options, key) == value:
            raise errors.NotImplemented(f"the option {key}={value} is not supported", remedy="Leave it out.")
