"""What passes between the kernel, the head, the agents and the ranks, and how."""
