"""A model and its policy as one ONNX file: building it, and running it."""
