"""What `nbdist.log` records, and its chart."""
