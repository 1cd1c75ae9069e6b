"""OpenAI's HTTP API over compiled models. It imports no torch."""
