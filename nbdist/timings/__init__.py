"""Timings of links, collectives and cells. The code that runs on the ranks is in `rank.timings`."""
