"""Embedding and reranking, against sentence-transformers."""
