"""How values are packed for a push or a pull."""
