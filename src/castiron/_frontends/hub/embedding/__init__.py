"""The front end for the embedding models and cross-encoders of sentence-transformers."""
