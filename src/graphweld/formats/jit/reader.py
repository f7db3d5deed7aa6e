"""The gate before PyTorch's loader."""

from __future__ import annotations

import importlib.util

from graphweld.contents import Buffer
from graphweld.errors import InputError, ReadError, UnsupportedError
from graphweld.formats.reading import Request
from graphweld.ir import Graph


def read(data: Buffer, request: Request) -> Graph:
    if data.rfind(b"/constants.pkl") < 0:
        raise ReadError(
            "this is a pickle from torch.save, which holds no graph, or a TorchScript file that is cut off",
            remedy="Copy the file again, or save the model with torch.export.save or torch.jit.save.",
        )
    if not request.trust:
        raise InputError(
            "only PyTorch can load a TorchScript file, and loading it runs code from the file",
            remedy="If you trust where it came from, pass trust=True or --trust. A .pt2 archive needs neither.",
        )
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError("a TorchScript file needs PyTorch", remedy="Run `pip install 'graphweld[torch]'`.")
    from graphweld.formats.jit.modules import read_module

    return read_module(data, request)
