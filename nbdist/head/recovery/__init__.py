"""Directs a heal, a refill or a sync. `rank.recovery` carries it out."""
