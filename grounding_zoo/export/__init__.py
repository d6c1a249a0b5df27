"""``gzoo export``: a trained model as an ONNX file, or as a directory for the Hugging Face hub."""
