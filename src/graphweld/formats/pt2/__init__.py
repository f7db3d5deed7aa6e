"""`.pt2` archives, as `torch.export.save` writes them. Nothing in one is unpickled or evaluated."""
