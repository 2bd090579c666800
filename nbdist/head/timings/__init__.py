"""Tells the ranks what to measure, one step at a time."""
