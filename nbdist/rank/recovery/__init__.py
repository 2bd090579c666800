"""A rank's part in a heal, a refill or a sync. `head.recovery` directs it."""
