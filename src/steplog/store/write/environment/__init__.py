"""Gathering what an attempt runs with: arguments, packages, hardware and git's state."""
