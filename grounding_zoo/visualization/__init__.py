"""Drawing of predictions, ground truth and training curves."""
