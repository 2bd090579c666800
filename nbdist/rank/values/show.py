"""Summarises an expression for `show`."""
