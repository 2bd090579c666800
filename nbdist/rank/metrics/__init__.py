"""Takes what `nbdist.log` is given, and sends it on."""
