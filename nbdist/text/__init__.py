"""Numbers, lists of ranks and tables as text, and pictures as SVG."""
