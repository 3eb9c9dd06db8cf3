"""TensorRT at the level of tensors: build an engine from an ONNX file, and run it on NumPy arrays."""
