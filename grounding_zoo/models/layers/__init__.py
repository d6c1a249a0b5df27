"""Layers and operators that several components share."""
