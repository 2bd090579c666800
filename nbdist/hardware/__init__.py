"""Reads a machine's cores, NUMA nodes and GPUs."""
