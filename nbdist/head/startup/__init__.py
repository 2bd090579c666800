"""From agents to ranks with a ready process group."""
