"""Measures links and collectives, and traces cells."""
