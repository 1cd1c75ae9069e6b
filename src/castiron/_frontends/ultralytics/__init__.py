"""Reads an Ultralytics model: a `YOLO`, or its checkpoint."""
