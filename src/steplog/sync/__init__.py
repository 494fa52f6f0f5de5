"""Sending a stored run to a service, through the `Logger` protocol."""
