"""`p2p` and `collectives`: what they measure, and how it is reported, saved and compared."""
