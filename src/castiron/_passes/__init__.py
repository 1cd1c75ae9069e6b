"""Passes: pure functions from Graph to Graph that hold for every target."""
