"""The stored format of a save: its folder, its manifest and its keys. It needs no torch."""
