"""File input and output. Every error names the file, and no reader runs code from a file."""
