"""The front end for transformers' encoder-decoders, of text or of speech."""
