"""The text that PyTorch prints for an FX graph."""
