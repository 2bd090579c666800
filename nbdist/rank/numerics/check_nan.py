"""Fails a cell at its first NaN or infinity."""
