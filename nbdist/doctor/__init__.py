"""What is wrong with a machine or a cluster, and the fix."""
