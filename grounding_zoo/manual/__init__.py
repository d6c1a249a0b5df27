"""Generators of documentation pages and figures."""
