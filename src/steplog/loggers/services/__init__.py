"""What `WandbLogger` and `MLflowLogger` are built from."""
