"""A rank's part in a save and in a load."""
