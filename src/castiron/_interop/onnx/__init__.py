"""ONNX. `model.to_model` writes any Graph, and `exporting` is the whole of `--to onnx`."""
