"""Writes and checks the forms that other runtimes take."""
