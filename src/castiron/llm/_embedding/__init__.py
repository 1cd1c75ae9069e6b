"""Runs a compiled model of sentence-transformers: an embedding model, or a cross-encoder."""
