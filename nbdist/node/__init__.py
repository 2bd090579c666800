"""What runs once on each node: the agent, the warm template and the store."""
