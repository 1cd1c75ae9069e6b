"""Reads a `YOLO` or its checkpoint."""
