"""Exact evaluation, and a thin trainer. This package needs PyTorch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("steplog.runners needs PyTorch: pip install torch") from error

from steplog.runners.classes import ClassificationRunner, PerplexityRunner
from steplog.runners.decoding import BeamSearchRunner, GreedyRunner
from steplog.runners.evaluation import Evaluation, evaluate
from steplog.runners.executors import BaseRunner, GraphExecutor
from steplog.runners.models import ModelPart
from steplog.runners.parts import Context, GenericModelPart, value
from steplog.runners.results import ExecutionResult, reduce_execution_results
from steplog.runners.tensors import LogitsRunner, RegressionRunner, TensorRunner
from steplog.runners.trainer import Trainer

__all__ = [
    "BaseRunner",
    "BeamSearchRunner",
    "ClassificationRunner",
    "Context",
    "Evaluation",
    "ExecutionResult",
    "GenericModelPart",
    "GraphExecutor",
    "GreedyRunner",
    "LogitsRunner",
    "ModelPart",
    "PerplexityRunner",
    "RegressionRunner",
    "TensorRunner",
    "Trainer",
    "evaluate",
    "reduce_execution_results",
    "value",
]
