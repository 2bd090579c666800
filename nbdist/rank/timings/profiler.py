"""Runs torch.profiler around a cell."""
