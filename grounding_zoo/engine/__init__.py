"""Model loading, training and evaluation."""
