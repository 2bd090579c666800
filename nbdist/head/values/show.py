"""Has every rank summarise an expression."""
