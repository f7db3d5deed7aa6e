"""What `import onnxruntime` finds under `python -m graphweld.ort`, which puts this folder first on Python's path."""

import sys
import types

from graphweld import ort

_public = {name: getattr(ort, name) for name in ort.__all__}
globals().update(_public, __path__=[])

# Programs import its classes, above all its errors, from these places too.
for _name in ("capi", "capi._pybind_state", "capi.onnxruntime_pybind11_state", "capi.onnxruntime_inference_collection"):
    _module = sys.modules[f"{__name__}.{_name}"] = types.ModuleType(f"{__name__}.{_name}")
    vars(_module).update(_public, __path__=[])
    _parent, _, _child = _module.__name__.rpartition(".")
    setattr(sys.modules[_parent], _child, _module)
