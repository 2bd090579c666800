"""Ways to start one agent on each node."""
