"""Numbers, lists of ranks and tables as text."""
