"""Quantisation: from a float32 Graph to one in lower precision, and what that cost."""
