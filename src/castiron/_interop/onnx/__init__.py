"""ONNX. `model.to_model` writes any Graph, and `check` compares the file with PyTorch."""
