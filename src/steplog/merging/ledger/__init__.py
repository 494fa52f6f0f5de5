"""Rank 0's side of merging: messages from all ranks in, rows and answers out."""
