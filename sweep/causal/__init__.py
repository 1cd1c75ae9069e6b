"""Generates text with a small seeded model of every causal architecture in transformers."""
