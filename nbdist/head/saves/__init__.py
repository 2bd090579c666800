"""Saves on disk: writing and loading them, on demand and by themselves."""
