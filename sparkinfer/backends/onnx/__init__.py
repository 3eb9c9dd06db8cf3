"""Models as ONNX graphs: the export, and ONNX Runtime."""
