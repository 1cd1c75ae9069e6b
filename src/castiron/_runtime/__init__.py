"""The C runtime, and its binding to Python."""
