"""Adapters for components from other libraries."""
