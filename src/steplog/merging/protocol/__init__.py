"""What ranks tell rank 0, and what rank 0 hands on."""
