"""A rank's part in `diff`."""
