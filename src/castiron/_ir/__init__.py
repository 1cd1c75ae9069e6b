"""The Graph: a small, typed, immutable description of a model that knows nothing of torch."""
