"""`nbdist.log`."""
