"""Summarises values where they live."""
