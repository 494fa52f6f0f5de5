"""Runs as text, figures and pages."""
