"""Process groups, and the hooks on torch.distributed."""
