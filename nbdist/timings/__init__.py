"""Timings of links, collectives and cells. Only `measuring` imports torch."""
