"""Read the weights out of an ONNX file. The graph is parsed, never run."""
