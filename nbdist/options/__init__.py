"""The one definition of every option, for the magics, Python calls and the terminal."""
