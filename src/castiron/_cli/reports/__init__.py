"""Turns the times of a method's steps into reports. None of it needs torch."""
