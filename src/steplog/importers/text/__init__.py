"""Logs in CSV and JSON."""
