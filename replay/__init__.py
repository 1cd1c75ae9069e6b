"""Shows whether two commits generate the same code and weights."""
