"""`--trace`: what the ranks record, who kept whom waiting, and how that is shown."""
