"""Measure castiron beside other CPU engines on the reference models."""
