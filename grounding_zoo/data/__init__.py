"""Datasets: annotation readers, augmentations, and the conversion of samples to batches."""
