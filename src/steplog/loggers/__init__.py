"""`Logger`, and one file per back end."""

from steplog.loggers.base import Callback, Logger
from steplog.loggers.console.terminal import share_terminal
from steplog.loggers.csv import CSVLogger
from steplog.loggers.feed import Feed
from steplog.loggers.jsonl import JSONLLogger
from steplog.loggers.mlflow import MLflowLogger
from steplog.loggers.progress import ProgressLogger
from steplog.loggers.tensorboard import TensorBoardLogger
from steplog.loggers.wandb import WandbLogger

__all__ = [
    "CSVLogger",
    "Callback",
    "Feed",
    "JSONLLogger",
    "Logger",
    "MLflowLogger",
    "ProgressLogger",
    "TensorBoardLogger",
    "WandbLogger",
    "share_terminal",
]
