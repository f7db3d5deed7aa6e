"""TorchScript `.pt` files. Only PyTorch can load one, and loading runs code from the file, so it takes `trust`."""
