"""`nbdist.compare`."""
