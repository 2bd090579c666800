"""Keeps what the ranks log."""
