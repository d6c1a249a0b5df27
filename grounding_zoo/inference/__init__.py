"""Inference with a trained model: the Inferencer, its results and their visualizations."""
