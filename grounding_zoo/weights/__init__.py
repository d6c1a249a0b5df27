"""The checkpoint format, converters for published weights, and state dict loading."""
