"""From a dataset to each rank's batches."""
