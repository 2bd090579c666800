"""The head's agents: launching them, letting them in and noticing their end."""
