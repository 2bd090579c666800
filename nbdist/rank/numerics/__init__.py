"""Finds the module in which a number goes wrong."""
