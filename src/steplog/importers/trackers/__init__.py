"""What W&B and MLflow keep on the local disk."""
