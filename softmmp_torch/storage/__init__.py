"""Model files, checkpoints and ONNX. Only this package knows of format versions."""
