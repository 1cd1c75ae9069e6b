"""The front end for transformers' models that turn speech into text."""
