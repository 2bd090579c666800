"""What the head does by itself to keep work: --autosave and --release-idle."""
