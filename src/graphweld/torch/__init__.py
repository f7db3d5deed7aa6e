"""Live PyTorch: `export`, `train_step`, and the back end that `torch.compile(backend="graphweld")` finds by name."""

from graphweld.torch.exporting import export
from graphweld.torch.training import train_step

__all__ = ["export", "train_step"]
