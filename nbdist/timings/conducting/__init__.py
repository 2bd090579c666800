"""What runs in the head: it tells ranks what to measure, one step at a time."""
