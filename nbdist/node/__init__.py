"""What runs once on each node: the agent, the fork server and the store."""
