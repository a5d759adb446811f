"""Fused training operators for PyTorch that run at the speed of memory."""

from . import nn
from ._native import __version__
from ._ops.norm_multiply_dropout import norm_multiply_dropout
from ._routing import portable

__all__ = ["__version__", "nn", "norm_multiply_dropout", "portable"]
