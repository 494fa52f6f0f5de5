"""The parts of `evaluate`'s pass over a dataset."""
