"""Showing and comparing what is on the ranks."""
