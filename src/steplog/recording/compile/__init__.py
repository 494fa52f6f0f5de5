"""Logging under torch.compile."""
