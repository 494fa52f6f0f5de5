"""Reads the numbers of thousands of series in one pass, without splitting them by name."""
