"""Live PyTorch: `export`, and the back end that `torch.compile(backend="graphweld")` finds by its entry point."""

from graphweld.torch.exporting import export

__all__ = ["export"]
