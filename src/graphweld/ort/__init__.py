"""ONNX Runtime's Python interface, on graphweld: `import graphweld.ort as onnxruntime`."""

from __future__ import annotations

from typing import Any

from graphweld.ort.description import ModelMetadata, NodeArg
from graphweld.ort.errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from graphweld.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from graphweld.ort.session import CPU, InferenceSession
from graphweld.ort.values import IOBinding, OrtValue

__version__ = "1.32.0"  # of the ONNX Runtime that this follows. Programs choose their files by it

__all__ = [
    "EPFail",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """graphweld has no log, no telemetry and no libraries to find."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore
set_default_logger_severity = set_default_logger_verbosity = _ignore
