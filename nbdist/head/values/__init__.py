"""Showing and comparing the ranks' values."""
