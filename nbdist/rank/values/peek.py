"""Evaluates an expression beside a running cell."""
