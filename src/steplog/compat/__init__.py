"""Drop-ins for `wandb` and torch's `SummaryWriter`, which store steplog runs and need neither."""

from steplog.compat import wandb
from steplog.compat.summary_writer import SummaryWriter

__all__ = ["SummaryWriter", "wandb"]
