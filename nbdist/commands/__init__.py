"""One module for each `nbdist` terminal command, with `main(argv)` giving the exit status."""
