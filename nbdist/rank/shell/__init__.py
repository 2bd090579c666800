"""The IPython shell that runs a rank's cells, with its output and prompts."""
