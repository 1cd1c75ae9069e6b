"""The front end for language models from transformers."""
