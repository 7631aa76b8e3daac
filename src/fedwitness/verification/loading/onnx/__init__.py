"""Read the weights out of an ONNX file, in PyTorch's layout. The graph is parsed, never run."""
