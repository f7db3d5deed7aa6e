"""What `import onnxruntime` finds under `python -m graphweld.ort`, which puts this folder first on Python's path."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

from graphweld import ort

_public = {name: getattr(ort, name) for name in ort.__all__}

# Where ONNX Runtime is installed, its tools stay within reach. They are plain Python, and run their models here.
_elsewhere = [
    _folder for _folder in sys.path if os.path.realpath(_folder) != os.path.dirname(os.path.realpath(__file__))
]
_installed = PathFinder.find_spec(__name__, _elsewhere)
globals().update(_public, __path__=list((_installed and _installed.submodule_search_locations) or ()))

# Programs import its classes, above all its errors, from these places too.
for _name in ("capi", "capi._pybind_state", "capi.onnxruntime_pybind11_state", "capi.onnxruntime_inference_collection"):
    _module = sys.modules[f"{__name__}.{_name}"] = module_from_spec(ModuleSpec(f"{__name__}.{_name}", None))
    vars(_module).update(_public, __path__=[])
    _parent, _, _child = _module.__name__.rpartition(".")
    setattr(sys.modules[_parent], _child, _module)
