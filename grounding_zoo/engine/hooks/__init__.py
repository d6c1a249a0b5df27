"""The training loop's hooks."""
