"""Finds where the ranks' values differ."""
