"""Takes a rank's live variables apart into pickles and storages, and puts them together again."""
