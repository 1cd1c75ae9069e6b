"""Reads an ONNX model."""
