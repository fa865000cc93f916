"""A released import path."""

from .deploy.evaluation import evaluate, predict

__all__ = ["evaluate", "predict"]
