"""The progress display, on a terminal or as plain lines."""
