"""Looks at values while a cell runs."""
