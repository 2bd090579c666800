"""Snapshots in memory, rollbacks and atomic cells."""
