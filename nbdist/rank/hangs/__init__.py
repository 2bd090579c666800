"""A rank's evidence for a verdict. `head.hangs` judges it."""
